"""Finds the source lines that explain how a program's costs have changed.

A report has no source text. So a line is recognized by what it does and costs, and by having moved
as far as other lines of its file.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from pocketpod.report.diff import pairing
from pocketpod.report.diff.places import Places, place_of
from pocketpod.report.diff.runs import Figure, Line, Program

Pair = tuple[Line | None, Line | None]
"""A line before and after. One side is None if the line is new or gone."""

_MAX_WEIGHED = 200
_MIN_GAIN = 0.35
# Lines are listed until they explain this share of a change. Each has to explain some of it.
_MOST_OF_IT, _MIN_SHARE = 0.8, 0.05
_MAX_FOR_A_FIGURE = 3
_COMPARED = (Figure.TIME, Figure.TRAFFIC, Figure.HBM)


@dataclasses.dataclass(frozen=True)
class LineChange:
    before: Line | None
    after: Line | None
    figure: Figure
    growth: float
    cause: str
    """The kind of work, the collective or the buffer on the line that has changed the most."""


def match(before: Program, after: Program, places: Places) -> list[Pair]:
    """Returns the lines of both programs, each paired with its like if it has one."""
    named = {line.name: line for line in after.lines if line.name}
    pairs = {line: named[line.name] for line in before.lines if line.name in named}
    old, new = map(_costliest, pairing.rest(before.lines, after.lines, pairs))
    costs = {line: [*map(line.cost, _COMPARED)] for line in (*old, *new)}
    likeness = {
        (a, b): 0.55 * pairing.overlap(a.traits, b.traits)
        + 0.15 * pairing.overlap(a.arrays, b.arrays)
        + 0.3 * _closeness(costs[a], costs[b])
        for a in old
        for b in new
        if _kind(a) == _kind(b)
    }
    # Each pair votes for the distance by which it would have moved.
    votes: dict[object, float] = collections.defaultdict(float)
    for (a, b), value in likeness.items():
        votes[_move(a, b)] += value**2

    def gain(a: Line, b: Line) -> float:
        if (a, b) not in likeness:
            return 0
        value = likeness[a, b]
        if places.is_same_file(a.source, b.source) and not a.name:
            others = votes[_move(a, b)] - value**2 + (_move(a, b)[2] == 0)
            value += 0.1 + 0.4 * others / (others + 1)
        elif not a.name:
            value -= 0.3
        return value - _MIN_GAIN

    pairs |= pairing.best(old, new, gain)
    gone, come = pairing.rest(old, new, pairs)
    return [*pairs.items(), *((line, None) for line in gone), *((None, line) for line in come)]


def explain(
    before: Program, after: Program, pairs: Sequence[Pair], figures: Iterable[Figure]
) -> list[LineChange]:
    """Returns the few lines that explain most of the change in each of `figures`."""
    found = []
    for figure in figures:
        whole = after.costs[figure] - before.costs[figure]
        # A line that seems to come or go may only have crossed the end of a report's list.
        cutoff = max(before.cutoffs.get(figure, 0), after.cutoffs.get(figure, 0))
        changes = [_change(old, new, figure, whole) for old, new in pairs]
        explained = 0.0
        for each in sorted(changes, key=lambda each: -each.growth / whole)[:_MAX_FOR_A_FIGURE]:
            share = each.growth / whole
            is_on_both = all(line and line.cost(figure) for line in (each.before, each.after))
            is_sure = is_on_both or abs(each.growth) > cutoff
            if is_sure and share >= _MIN_SHARE and explained < _MOST_OF_IT:
                found.append(each)
                explained += share
    return found


def _change(before: Line | None, after: Line | None, figure: Figure, whole: float) -> LineChange:
    growths: dict[str, float] = collections.defaultdict(int)
    for line, sign in ((after, 1), (before, -1)):
        for (each, cause), cost in line.parts.items() if line else ():
            if each is figure:
                growths[cause] += sign * cost
    cause = max(growths, key=lambda each: growths[each] / whole, default="")
    return LineChange(before, after, figure, sum(growths.values()), cause)


def _costliest(lines: Sequence[Line]) -> list[Line]:
    """Bounds the number of lines, of which only those with collectives can be many."""
    return sorted(lines, key=lambda each: -(each.cost(Figure.TRAFFIC) or math.inf))[:_MAX_WEIGHED]


def _kind(line: Line) -> tuple[bool, bool]:
    """Tells source lines, named arrays and the work that has no line apart."""
    return bool(line.source), bool(line.name)


def _move(before: Line, after: Line) -> tuple[str, str, int]:
    old, new = place_of(before.source), place_of(after.source)
    return old.file, new.file, new.line - old.line


def _closeness(before: Sequence[float], after: Sequence[float]) -> float:
    """Compares the costs that both lines have. Equal costs say much more than similar ones."""
    shared = [(a, b) for a, b in zip(before, after, strict=True) if a and b]
    return sum(min(a, b) / max(a, b) for a, b in shared) / len(shared) if shared else 0
