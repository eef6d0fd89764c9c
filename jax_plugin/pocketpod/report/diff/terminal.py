"""Prints a comparison as plain text."""

import textwrap
from collections.abc import Iterator

from pocketpod.analysis import text
from pocketpod.report.diff import wording
from pocketpod.report.diff.comparison import Comparison
from pocketpod.report.diff.layout import Phrase, Row, Screen

_WIDTH = 100


def render(comparison: Comparison) -> str:
    return "\n".join(_lines(wording.screen(comparison)))


def _lines(screen: Screen) -> Iterator[str]:
    for each in (screen.headline, *screen.problems):
        yield from _wrapped(each)
    yield from _table([Row([], cells=("before", "after", "change")), *screen.table])
    for section in screen.lines:
        yield from _wrapped(section.title)
        yield text.columns([[*map("".join, row)] for row in section.rows], numbers=[0])
    yield screen.findings_title
    for item in screen.findings:
        yield from _wrapped(item.title, "  ")
        yield from _wrapped([item.message], "    ")
    for each in (*screen.notes, screen.conclusion):
        yield from _wrapped(each)


def _table(rows: list[Row]) -> Iterator[str]:
    """A row without figures is a heading, whose length does not widen the first column."""
    figures = [
        ("  " * row.depth + "".join(row.label), *row.cells, "over the limit" * row.is_over)
        for row in rows
        if any(row.cells)
    ]
    aligned = iter(text.columns(figures, numbers=[1, 2, 3]).splitlines())
    for row in rows:
        yield from [next(aligned)] if any(row.cells) else _wrapped(row.label, "  ")


def _wrapped(phrase: Phrase, indent: str = "") -> list[str]:
    return textwrap.wrap(
        "".join(phrase),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
