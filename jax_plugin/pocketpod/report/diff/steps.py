"""Counts the steps of two runs, so that their calls can be added up for as many steps.

A report has the number of each program's calls, and not their order, which `report.step` relies on.
"""

import math
from collections.abc import Sequence

from pocketpod.report.diff.runs import Figure, Program

Pair = tuple[Program | None, Program | None]
"""A program before and after. One side is None if the program is new or gone."""

# A program with this share of the most FLOPs in a call computes with the model.
_MODEL_FLOPS_SHARE = 0.01


def counter(programs: Sequence[Program]) -> Program | None:
    """Returns the program whose calls are most likely the run's steps.

    That is the repeated one that updates the most state. An evaluation may be called more often and
    cost more in all, and so may the accumulation of gradients. What makes the weights one by one
    is repeated too, but does not use the model.
    """
    if not programs:
        return None
    model = max(programs, key=lambda each: each.costs[Figure.FLOPS])
    using_model = (
        each
        for each in programs
        if each.costs[Figure.FLOPS] >= _MODEL_FLOPS_SHARE * model.costs[Figure.FLOPS]
        or 2 * each.argument_bytes > model.argument_bytes
    )
    return max(
        using_model, key=lambda each: (each.calls > 1, each.state_bytes, -each.calls, each.work)
    )


def comparable_calls(pairs: Sequence[Pair]) -> list[tuple[float, float]]:
    """Returns each pair's calls, as if the baseline had taken as many steps as the later run."""
    kept = {old: new for old, new in pairs if old and new}
    step = counter([*kept])
    calls = [
        (old.counted_calls if old else 0, new.counted_calls if new else 0) for old, new in pairs
    ]
    of_step = [
        i
        for i, (old, new) in enumerate(pairs)
        if step and (_is_variant(old, step) or _is_variant(new, kept[step]))
    ]
    if all(calls[i][0] == calls[i][1] for i in of_step if all(pairs[i])):
        # The calls of a variant that comes or goes take the place of no others, so are no steps.
        of_step = [i for i in of_step if all(pairs[i])]
    before, after = (sum(calls[i][side] for i in of_step) or 1 for side in (0, 1))
    scaled = [_scaled(old, new, before, after) for old, new in calls]
    # The step's variants share the steps among them.
    stretch = after / (sum(scaled[i] for i in of_step) or 1)

    def comparable(i: int) -> tuple[float, float]:
        if i in of_step:
            return scaled[i] * stretch, calls[i][1]
        # Beside a loop, what runs once costs next to nothing in a real run.
        if max(calls[i]) == 1:
            return (0, 0) if min(before, after) > 1 else calls[i]
        return scaled[i], calls[i][1]

    return [*map(comparable, range(len(pairs)))]


def _is_variant(program: Program | None, step: Program) -> bool:
    """Returns whether a program is the step's function, compiled for these or other arguments.

    That is common, as when the first call's arguments have another sharding or a weak type.
    """
    return (
        program is not None
        and program.has_name_of(step)
        and 2 * program.state_bytes >= step.state_bytes
        and 2 * program.argument_bytes >= step.argument_bytes
    )


def _scaled(old: int, new: int, steps_before: int, steps_after: int) -> float:
    """Returns the number nearest to `new` that `old` calls may become by the steps alone.

    The calls may follow the number of steps or be fixed, so anything between is no change.
    """
    fewest = most = old * steps_after / steps_before
    if not new:
        return fewest
    if 0 < old < steps_before:  # It runs every few steps, and may have been about to run again.
        fewest, most = math.floor(fewest), math.ceil((old + 1) * steps_after / steps_before) - 1
    return min(max(new, min(old, fewest)), max(old, most))
