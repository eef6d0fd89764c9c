"""Computes the geometry of the plan's plot of speed against cost. Both axes are logarithmic."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from pocketpod.planning import ranking, table
from pocketpod.planning.table import Row

_MARGIN = 0.06
_MAX_TICKS, _MAX_LABELS = 8, 12


@dataclasses.dataclass(frozen=True)
class Dot:
    """Positions are percentages, from the left and from the top."""

    row: Row
    x: float
    y: float
    is_labelled: bool


@dataclasses.dataclass(frozen=True)
class Plot:
    dots: Sequence[Dot]
    """The best come last, so that they are drawn on top."""
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    unit: str
    """The amount of work whose cost the horizontal axis shows."""


def of(rows: Sequence[Row]) -> Plot | None:
    fitting = [row for row in rows if row.figures]
    if not fitting:
        return None
    unit = table.work_unit([row.candidate for row in fitting])
    costs = [unit * ranking.cost_of(row.candidate) for row in fitting]
    rates = [row.candidate.work_per_second or 0 for row in fitting]
    (x, x_ticks), (y, y_ticks) = _axis(costs), _axis(rates)
    dots: list[Dot] = []
    labelled: list[Dot] = []
    for row, cost, rate in zip(fitting, costs, rates, strict=True):
        dot = Dot(row, x(cost), round(100 - y(rate), 2), is_labelled=False)
        has_room = all(abs(dot.y - it.y) > 4 or abs(dot.x - it.x) > 30 for it in labelled)
        if row.candidate.is_efficient and has_room and len(labelled) < _MAX_LABELS:
            labelled.append(dot := dataclasses.replace(dot, is_labelled=True))
        dots.append(dot)
    return Plot(
        dots[::-1],
        [(x(each), table.format_count(each)) for each in x_ticks],
        [(round(100 - y(each), 2), table.format_count(each)) for each in y_ticks],
        table.format_count(unit),
    )


def _axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[float]]:
    """Returns the function that gives a value's position, and round values for the ticks."""
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max(_MARGIN * (high - low), 0.05)
    low, high = low - margin, high + margin
    decades = range(math.floor(low), math.ceil(high))
    fine = [n / 10 for n in (*range(10, 20), *range(20, 50, 2), *range(50, 100, 5))]
    for mantissas in (fine, (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 3, 5), (1, 3), (1,)):
        ticks = [m * 10.0**e for e in decades for m in mantissas if low < math.log10(m) + e < high]
        if len(ticks) <= _MAX_TICKS:
            break
    return lambda value: round(100 * (math.log10(value) - low) / (high - low), 2), ticks
