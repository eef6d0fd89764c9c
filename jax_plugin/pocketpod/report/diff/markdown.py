"""Prints a comparison as GitHub-flavored Markdown, for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pocketpod.report.diff import wording
from pocketpod.report.diff.comparison import Comparison
from pocketpod.report.diff.layout import Phrase, Quote, Row, Screen


def render(comparison: Comparison) -> str:
    return "\n\n".join(filter(None, _blocks(wording.screen(comparison))))


def _blocks(screen: Screen) -> Iterator[str]:
    yield f"### pocketpod: {_inline(screen.headline).removesuffix('.')}"
    yield from map(_inline, (screen.conclusion, *screen.problems))
    yield _table(("Estimate", "Before", "After", "Change"), "lrrr", map(_cells, screen.table))
    for section in screen.lines:
        yield _inline(section.title)
        rows = ([*map(_inline, row)] for row in section.rows)
        yield _table(("Change", "In", "Where", "What"), "rlll", rows)
    yield screen.findings_title
    yield "\n".join(
        f"- {_inline(item.title)}{': ' * bool(item.message)}{_code(item.message)}"
        for item in screen.findings
    )
    yield from map(_inline, screen.notes)


def _cells(row: Row) -> list[str]:
    before, after, change = row.cells
    label = "&emsp;" * row.depth + _inline(row.label)
    return [label, before, after, f"**{change}**" if row.is_over else change]


def _table(heads: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    rule = ["---:" if side == "r" else "---" for side in alignment]
    # In a table, a pipe ends the cell even inside a code span.
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in (heads, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def _inline(phrase: Phrase) -> str:
    return "".join(_code(part) if isinstance(part, Quote) else part for part in phrase)


def _code(quote: Quote) -> str:
    """Returns a code span, in which no HTML, link, mention or emphasis takes effect."""
    fence = "`" * (1 + max(map(len, re.findall("`+", quote)), default=0))
    padding = " " * ("`" in quote)
    return quote and f"{fence}{padding}{quote}{padding}{fence}"
