"""What is probably a mistake in a program or a run. docs/findings.md describes each."""

import dataclasses
from collections.abc import Iterable

CODES = (
    "memory-tight",
    "multi-host-read",
    "replicated-array",
    "not-donated",
    "slow-link",
    "large-reshard",
    "padding",
    "recompile",
    "sharding-group",
)
"""The gravest comes first."""

NOTABLE_HBM_FRACTION = 0.01
"""Of a device's HBM."""


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    message: str
    """What was seen, how large it is, and what to do."""
    source: str
    bytes: int = 0
    """The memory or the traffic that is at stake on a device, if it is about either."""
    subject: str = ""
    """What it is about. A run has one finding for each code and subject."""


def ordered(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Of those with one code and subject, the largest stays, or else the first."""
    kept: dict[tuple[str, str], Finding] = {}
    for each in sorted(findings, key=lambda each: (CODES.index(each.code), -each.bytes)):
        kept.setdefault((each.code, each.subject), each)
    return tuple(kept.values())


def parse_codes(codes: str | Iterable[str]) -> frozenset[str]:
    """Takes "all", "padding,recompile" or a list. Raises ValueError for an unknown code."""
    text = codes if isinstance(codes, str) else ",".join(codes)
    words = text.lower().replace("_", "-").replace(",", " ").split()
    for word in words:
        if word != "all" and word not in CODES:
            raise ValueError(
                f"There is no finding {word!r:.100}. The codes are {', '.join(CODES)}, and all."
            )
    return frozenset(CODES if "all" in words else words)
