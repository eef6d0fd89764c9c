"""Describes a screen of sentences and tables, which any format can print."""

import dataclasses
from collections.abc import Sequence

_MAX_MESSAGE = 380


class Quote(str):
    """Text from a report, on one line and without control characters. It is never markup."""

    def __new__(cls, raw: str, most: int = _MAX_MESSAGE) -> "Quote":
        words = " ".join(raw.split())
        words = words if len(words) <= most else words[: most - 3] + "..."
        return super().__new__(cls, "".join(c if c.isprintable() else "?" for c in words))


Phrase = Sequence[str]
"""Our own words and `Quote`s, to be joined."""


@dataclasses.dataclass(frozen=True)
class Row:
    label: Phrase
    depth: int = 0
    cells: Sequence[str] = ("", "", "")
    """The figure before, after, and its change."""
    is_over: bool = False


@dataclasses.dataclass(frozen=True)
class Section:
    title: Phrase
    rows: Sequence[Sequence[Phrase]]
    """Each row is a growth, a figure's name, a place and a cause."""


@dataclasses.dataclass(frozen=True)
class Item:
    title: Phrase
    message: Quote


@dataclasses.dataclass(frozen=True)
class Screen:
    headline: Phrase
    problems: Sequence[Phrase]
    table: Sequence[Row]
    lines: Sequence[Section]
    findings_title: str
    findings: Sequence[Item]
    notes: Sequence[Phrase]
    conclusion: Phrase
