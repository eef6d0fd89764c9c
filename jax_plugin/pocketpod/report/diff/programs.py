"""Finds which program of one run is which of another.

A program's id changes with any edit, and its line with any edit above it. Its name may change too,
and several programs may share one. So no single trait decides, and all are weighed together.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence

from pocketpod.report.diff import pairing
from pocketpod.report.diff.runs import Figure, Program, Run, is_large, total_work

# The work of weighing grows with the square of the number of programs.
_MAX_WEIGHED, _MAX_WEIGHED_OF_ONE_NAME = 300, 8
# Programs of different names must be this alike, from 0 to 1, to be one that was renamed.
_MIN_LIKENESS = 0.5


@dataclasses.dataclass(frozen=True)
class _Profile:
    """What a program is recognized by."""

    arguments: frozenset[str]
    types: frozenset[str]
    traits: frozenset[str]
    rank: int
    """How many programs of the same name were compiled before it."""


def match(before: Run, after: Run) -> dict[Program, Program]:
    """Maps each program of `before` that `after` also has to that one."""
    pairs = _unchanged(before.programs, after.programs)
    old, new = map(_by_work, pairing.rest(before.programs, after.programs, pairs))
    pairs |= pairing.best(old[:_MAX_WEIGHED], new[:_MAX_WEIGHED], _weigher(before, after))
    return pairs | _in_order(*pairing.rest(old, new, pairs), key=lambda each: each.name)


def _unchanged(before: Sequence[Program], after: Sequence[Program]) -> dict[Program, Program]:
    """Pairs programs of equal names and costs, where that leaves no doubt.

    If a function's batches of 8 and 16 become 16 and 32, the two of 16 are not the same program.
    """
    pairs, named = {}, _grouped(after, lambda each: each.name)
    for name, old in _grouped(before, lambda each: each.name).items():
        new = named.get(name, [])
        equal = _in_order(_by_work(old), _by_work(new), key=lambda each: (*each.costs.values(),))
        fewest = min(len(old), len(new))
        if len(equal) == fewest or fewest > _MAX_WEIGHED_OF_ONE_NAME:
            pairs.update(equal)
    return pairs


def _weigher(before: Run, after: Run) -> Callable[[Program, Program], float]:
    profiles = _profiles(before) | _profiles(after)
    step = before.step
    step_name = step.name if step and after.step and step.has_name_of(after.step) else None

    def gain(old: Program, new: Program) -> float:
        is_named_alike = old.name == new.name
        if not (is_named_alike or old in before.major or is_large(old)):
            return 0  # Small eager ops all look alike, but for their names.
        if not is_named_alike and step_name in (old.name, new.name):
            return 0  # The step is compiled once more or once less.
        a, b = profiles[old], profiles[new]
        size = pairing.closeness(old.work, new.work)
        size = (size + pairing.closeness(old.costs[Figure.HBM], new.costs[Figure.HBM])) / 2
        likeness = (
            0.35 * size
            + 0.25 * pairing.overlap(a.traits, b.traits)
            + 0.2 * pairing.overlap(a.arguments, b.arguments)
            + 0.1 * pairing.overlap(a.types, b.types)
            + 0.1 * ((old.calls > 1) == (new.calls > 1))
            + 0.15 * (old is before.step and new is after.step)
        )
        if is_named_alike:
            return 0.35 + likeness + 0.05 * (a.rank == b.rank) + 0.02 * (old.calls == new.calls)
        return likeness if likeness >= _MIN_LIKENESS else 0

    return lambda old, new: gain(old, new) ** 2  # One good pair is worth more than two poor ones.


def _profiles(run: Run) -> dict[Program, _Profile]:
    return {
        program: _Profile(
            frozenset(program.arguments),
            frozenset(program.arguments.values()),
            frozenset(t for line in program.lines if not line.name for t in line.traits),
            rank,
        )
        for named in _grouped(run.programs, lambda each: each.name).values()
        for rank, program in enumerate(named)
    }


def _by_work(programs: Sequence[Program]) -> list[Program]:
    return sorted(programs, key=total_work, reverse=True)


def _in_order(
    before: Sequence[Program], after: Sequence[Program], key: Callable[[Program], Hashable]
) -> dict[Program, Program]:
    """Pairs the first of each side that have the same key, then the second, and so on."""
    groups = _grouped(after, key)
    return {
        old: new
        for value, group in _grouped(before, key).items()
        for old, new in zip(group, groups.get(value, []), strict=False)
    }


def _grouped(
    programs: Sequence[Program], key: Callable[[Program], Hashable]
) -> dict[Hashable, list[Program]]:
    groups = collections.defaultdict(list)
    for each in programs:
        groups[key(each)].append(each)
    return groups
