"""Findings are likely mistakes in a program or a run. docs/findings.md describes each."""

import dataclasses
from collections.abc import Iterable

from pocketpod.errors import did_you_mean

CODES = (
    "memory-tight",
    "vmem-tight",
    "multi-host-read",
    "tpu-unsupported",
    "replicated-array",
    "not-donated",
    "slow-link",
    "large-reshard",
    "padding",
    "recompile",
    "sharding-group",
)
"""The findings' codes, the most severe first."""

NOTABLE_HBM_FRACTION = 0.01
"""The fraction of a device's HBM above which a size is worth a finding."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely mistake in a program or a run."""

    code: str
    """The kind of mistake, such as "padding". docs/findings.md lists the codes."""
    message: str
    """What was found, how large it is, and what to do."""
    source: str
    """The source line, such as "train.py:41", or an empty string if it is unknown."""
    bytes: int = 0
    """The memory or the traffic that is at stake on one device, or 0."""
    subject: str = ""
    """What the finding is about. A run has one finding for each code and subject."""


def ordered(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sorts findings by severity and size, and keeps the first for each code and subject."""
    kept: dict[tuple[str, str], Finding] = {}
    for each in sorted(findings, key=lambda each: (CODES.index(each.code), -each.bytes)):
        kept.setdefault((each.code, each.subject), each)
    return tuple(kept.values())


def parse_codes(codes: str | Iterable[str]) -> frozenset[str]:
    """Parses "all", "padding,recompile" or a list. Raises ValueError for an unknown code."""
    text = codes if isinstance(codes, str) else ",".join(codes)
    words = text.lower().replace("_", "-").replace(",", " ").split()
    for word in words:
        if word != "all" and word not in CODES:
            raise ValueError(
                f"There is no finding {word!r:.100}.{did_you_mean(word, [*CODES, 'all'])} "
                f"The codes are {', '.join(CODES)}, and all."
            )
    return frozenset(CODES if "all" in words else words)
