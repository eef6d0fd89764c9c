"""Lays a ranking out as a table, which the terminal and the page both show."""

import dataclasses
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.planning import ranking
from pocketpod.planning.candidate import Candidate, as_text
from pocketpod.planning.ranking import Ranking

_MAX_FITTING_ROWS, _MAX_OTHER_ROWS, _MAX_NOTES = 30, 10, 10
_WIDTH = 100
_EFFICIENT, _CLOSE, _DOUBTFUL = "*", "~", "?"
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


@dataclasses.dataclass(frozen=True)
class Row:
    candidate: Candidate
    rank: int
    marks: str
    settings: Sequence[str]
    """The pod and each value."""
    figures: Sequence[str]
    """The cells with speed, memory and cost. A candidate that does not fit has none."""

    @property
    def cause(self) -> str:
        outcome = self.candidate.outcome.replace("-", " ")
        return f"{outcome}: {ranking.one_line(self.candidate.cause)}"


@dataclasses.dataclass(frozen=True)
class Table:
    headline: str
    setting_heads: Sequence[str]
    figure_heads: Sequence[str]
    rows: Sequence[Row]
    legend: Sequence[str]


def of(ranked: Ranking) -> Table:
    candidates = ranked.candidates
    names = [*candidates[0].values] if candidates else []
    columns = _columns(ranked) if any(each.work_per_second for each in candidates) else {}
    rows = [
        Row(
            each,
            i + 1,
            _EFFICIENT * each.is_efficient
            + _CLOSE * (i > 0 and ranking.are_close(candidates[i - 1], each))
            + _DOUBTFUL * bool(each.caveats),
            [each.pod, *(text.shortened(as_text(each.values[name])) for name in names)],
            [cell(each) for cell in columns.values()] if each.work_per_second else [],
        )
        for i, each in enumerate(candidates)
    ]
    cost = "cost" if "cost/h" in columns else "chip-hours"
    meanings = {
        _EFFICIENT: f"No other candidate beats it in both speed and {cost}.",
        _CLOSE: "It is closer to the row above than the model's error.",
        _DOUBTFUL: "A note below gives a reason to doubt its time.",
    }
    legend = [f"{k} {v}" for k, v in meanings.items() if any(k in row.marks for row in rows)]
    return Table(_headline(ranked), ["pod", *names], [*columns], rows, legend)


def as_lines(ranked: Ranking, page: str | None = None) -> str:
    """Returns the table as text that ends with the winner. `page` is where the plan's page is."""
    table = of(ranked)
    lines = [table.headline, *_grid(table), *table.legend]
    for note in ranked.notes[:_MAX_NOTES]:
        lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    if rest := ranked.notes[_MAX_NOTES:]:
        lines.append(
            f"--json and the page of --report have {text.counted(len(rest), 'more note')}."
        )
    if page:
        lines.append(f"Report: {text.relative(page)}")
    if ranked.candidates and (best := ranked.candidates[0]).command and best.work_per_second:
        lines += f"The winner{' so far' * bool(ranked.unfinished)}:", shlex.join(best.command)
    return text.printable("\n".join(lines))


def format_count(count: float) -> str:
    """Returns three digits with an SI prefix, such as "1.25M"."""
    rounded = float(f"{count:.3g}")
    power = (len(f"{rounded:.0f}") - 1) // 3
    return f"{rounded / 1000**power:.3g}{_PREFIXES[power]}" if power < 7 else f"{count:.3g}"


def format_money(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 999.5 else f"{amount:#.3g}".rstrip(".")


def work_unit(candidates: Sequence[Candidate]) -> int:
    """Returns the power of 1,000 of work that costs at least 1, so that costs are easy to read."""
    costs = [ranking.cost_of(each) for each in candidates if each.work_per_second]
    return next((1000**i for i in range(6) if min(costs, default=1) * 1000**i >= 1), 1000**6)


def _headline(ranked: Ranking) -> str:
    count = len(ranked.candidates)
    fitting = sum(each.outcome == "fits" for each in ranked.candidates)
    verb = "fits" if 1 in (fitting, count) else "fit"
    sentences = [f"{fitting:,} of {text.counted(count, 'candidate')} {verb}."]
    if ranked.unfinished:
        sentences.append(f"The plan was interrupted, with {ranked.unfinished:,} more to go.")
    if fitting:
        work = f"A step's work is {ranked.work}. " if ranked.work else ""
        sentences.append(f"{work}Times are estimates.")
    return " ".join(sentences)


def _columns(ranked: Ranking) -> dict[str, Callable[[Candidate], str]]:
    noun, unit = "work" if ranked.work else "steps", work_unit(ranked.candidates)
    columns: dict[str, Callable[[Candidate], str]] = {
        f"{noun}/s": lambda it: format_count(it.work_per_second or 0),
        "step": lambda it: text.format_seconds(it.expected_seconds or 0),
        "FLOPs": lambda it: text.format_share(it.flops_utilization or 0),
        "HBM": _memory,
        "bound by": _largest_part,
        f"{noun}/chip-h": lambda it: format_count(it.work_per_chip_hour or 0),
    }
    if any(each.cost_per_hour for each in ranked.candidates):
        columns |= {
            "cost/h": lambda it: format_money(it.cost_per_hour or 0),
            f"cost/{format_count(unit)} {noun}": lambda it: format_money(
                ranking.cost_of(it) * unit
            ),
        }
    return columns


def _memory(candidate: Candidate) -> str:
    peak, limit = candidate.peak_hbm_bytes or 0, candidate.hbm_limit_bytes
    return format_bytes(peak) + (f" {text.format_share(peak / limit):>4}" if limit else "")


def _largest_part(candidate: Candidate) -> str:
    parts = candidate.breakdown or {}
    name = max(parts, key=parts.__getitem__)
    share = text.format_share(parts[name] / sum(parts.values()))
    return f"{name.removesuffix('-bound')} {share:>4}"


def _grid(table: Table) -> Iterator[str]:
    """A long table is cut short, but keeps the efficient candidates."""
    fitting = [row for row in table.rows if row.figures]
    shown = [row for row in fitting if row.rank <= _MAX_FITTING_ROWS or row.candidate.is_efficient]
    others = table.rows[len(fitting) :]
    for outcome in ("fits", "too-big", "failed"):
        shown += [row for row in others if row.candidate.outcome == outcome][:_MAX_OTHER_ROWS]
    if not shown:
        return
    blank = [""] * len(table.figure_heads)
    cells = [["", "", *table.setting_heads, *table.figure_heads]]
    cells += [[str(it.rank), it.marks, *it.settings, *(it.figures or blank)] for it in shown]
    first_figure = 2 + len(table.setting_heads)
    head, *lines = text.columns(cells, [0, *range(first_figure, len(cells[0]))]).split("\n")
    width = max(map(len, text.columns([it[:first_figure] for it in cells], [0]).split("\n")))
    yield head
    for row, line in zip(shown, lines, strict=True):
        yield line if row.figures else f"{line:{width}}  {row.cause}"
    if rest := len(table.rows) - len(shown):
        yield f"  and {rest:,} more, which --json and the page of --report have"
