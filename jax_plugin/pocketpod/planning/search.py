"""Finds the largest value that fits, in few runs.

Memory grows about linearly with a batch size or a length, so two runs predict the answer, and two
more confirm it. Where the predictions stall, the search gallops and bisects instead. A value that
fails says nothing of memory: it is taken to be indivisible by something, or past a limit of the
script's own. The search guesses which, and checks its guess before it ends.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from pocketpod.planning.measurement import Measurement

# After this many runs, every other run bisects.
_PREDICTED_RUNS = 5
# A script that fails with this many values, and works with none, is taken to be broken.
_MAX_FAILED_STARTS = 4
_MAX_TRIAL_DIVISOR = 10_000


@dataclasses.dataclass
class LargestSearch:
    values: Sequence[int]
    """The values to choose from, in ascending order."""
    devices: int
    start: int | None = None
    """A value that is likely to be near the answer, such as a similar combination's."""
    tried: dict[int, Measurement] = dataclasses.field(default_factory=dict)

    @property
    def largest(self) -> int | None:
        """The largest value that is known to fit."""
        return max(self._with("fits"), default=None)

    @property
    def answer(self) -> int:
        """The largest value that fits, or else the smallest that is too big, or that has failed."""
        return min(self._with("too-big") or self.tried) if self.largest is None else self.largest

    @property
    def bound(self) -> int | None:
        """The smallest value above the largest that is too big, or fails though it is divisible."""
        bounds = self._with("too-big")
        if self.largest is not None:
            unit = self._unit()
            bounds += (each for each in self._with("failed") if each % unit == 0)
            bounds = [each for each in bounds if each > self.largest]
        return min(bounds, default=None)

    def next_value(self) -> int | None:
        """Returns the value to try next, or None if the search is over."""
        if not self.tried:
            return self.values[0] if self.start is None else self.start
        if not self._with("fits", "too-big"):
            return self._next_start()
        if open_values := self._open_values():
            return open_values[self._choose(open_values)]
        return next(itertools.chain(self._neighbours(), self._unit_checks()), None)

    def _with(self, *outcomes: str) -> list[int]:
        return [value for value, each in self.tried.items() if each.outcome in outcomes]

    def _next_start(self) -> int | None:
        """Returns a value that many things divide, to try while all have failed."""
        first, last = self.values[0], self.values[-1]
        for_each_device = -(-first // self.devices) * self.devices
        power_of_two = 1 << max(last.bit_length() - 1, 0)
        by_three = 3 << max((last // 3).bit_length() - 1, 0)
        starts = first, for_each_device, by_three, power_of_two, last, *self.values[1:3]
        untried = (each for each in starts if each in self.values and each not in self.tried)
        return next(untried, None) if len(self.tried) < _MAX_FAILED_STARTS else None

    def _units(self) -> list[int]:
        """Returns the numbers that the script may need its value to be a multiple of."""
        if not self._with("failed"):
            return [1]
        common = math.gcd(*self._with("fits", "too-big"))
        trials = range(1, min(math.isqrt(common), _MAX_TRIAL_DIVISOR) + 1)
        divisors = {it for each in trials if common % each == 0 for it in (each, common // each)}
        return sorted(divisors | {1})

    def _unit(self) -> int:
        """Returns the likeliest unit, which divides the fewest of the values that have failed."""
        failed = self._with("failed")
        return min(self._units(), key=lambda unit: sum(n % unit == 0 for n in failed))

    def _multiples(self, unit: int) -> Sequence[int]:
        values = self.values
        if not isinstance(values, range):
            return [each for each in values if each % unit == 0]
        stride, known = math.lcm(values.step, unit), self._with("fits", "too-big")[0]
        return range(values.start + (known - values.start) % stride, values.stop, stride)

    def _open_values(self) -> Sequence[int]:
        """Returns the multiples of the unit that are left between the runs so far."""
        values = self._multiples(self._unit())
        if (bound := self.bound) is not None:
            values = values[: bisect.bisect_left(values, bound)]
        # If nothing has fitted, what has failed below the bound was too small for the script.
        floor = max((each for each in self.tried if each in values), default=None)
        return values if floor is None else values[bisect.bisect_right(values, floor) :]

    def _neighbours(self) -> Iterator[int]:
        """Yields the values just after the largest, in case one has failed for its own reason."""
        if self.largest is None:
            return
        after = bisect.bisect_right(self.values, self.largest)
        for value in self.values[after : after + 2]:
            if value not in self.tried:
                yield value
            elif self.tried[value].outcome == "too-big" or value % self._unit():
                break

    def _unit_checks(self) -> Iterator[int]:
        """Yields a value to try for each possible unit with which a larger value could fit.

        No limit explains a failure below a value that has run. So such a failure rules out all of
        its divisors as the unit, and a value in that range tells the most.
        """
        highest = max(self._with("fits", "too-big"))
        indivisible = [each for each in self._with("failed") if each < highest]
        floor = -math.inf if self.largest is None else self.largest
        ceiling = min((each for each in self._with("too-big") if each > floor), default=math.inf)
        for unit in reversed(self._units()):
            values = self._multiples(unit)
            after = bisect.bisect_right(values, floor)
            if after == len(values) or any(each % unit == 0 for each in indivisible):
                continue
            above, below = values[after], values[max(after - 2, 0)]
            if above < ceiling and above not in self.tried:
                yield above if above < highest or below in self.tried else below

    def _choose(self, values: Sequence[int]) -> int:
        """Returns the index of the one to try among the open `values`."""
        end, middle, predicted = len(values) - 1, len(values) // 2, self._predict()
        outcomes = [each.outcome for each in self.tried.values()]
        is_overdue = len(outcomes) >= _PREDICTED_RUNS and len(outcomes) % 2 == 1
        if self.bound is not None:
            has_failed_bound = self.tried[self.bound].outcome == "failed"
            if predicted is None or is_overdue or has_failed_bound:
                return middle
        if predicted is None:
            predicted = 4 * max(values[0], 1)
        index = max(bisect.bisect_right(values, predicted) - 1, 0)
        # From the fourth run in a row on the same side of the answer, the least stride doubles.
        side, streak = next(itertools.groupby(reversed(outcomes)))
        stride = 2 ** max(len([*streak]) - 3, 0) - 1
        if side == "fits":
            return max(index, min(stride, middle))
        return min(index, max(end - stride, middle))

    def _predict(self) -> float | None:
        """Returns the value at which the memory would reach the limit, if the runs can tell."""
        sized = {value: each for value, each in self.tried.items() if each.peak_hbm_bytes}
        needed = {x: (each.peak_hbm_bytes or 0) - each.prefetch_bytes for x, each in sized.items()}
        fitting = sorted(value for value in sized if sized[value].outcome == "fits")
        refused = sorted(sized.keys() - {*fitting})
        nearest = fitting[-1] if fitting else next(iter(refused), None)
        if not nearest or not (limit := sized[nearest].hbm_limit_bytes):
            return None
        # Near the limit the compiler recomputes values, which flattens the curve for a while. So
        # the steepest line through the nearest run is the one to trust.
        others = refused[:1] if fitting and refused else sized.keys() - {nearest}
        slopes = [(needed[x] - needed[nearest]) / (x - nearest) for x in others if x != nearest]
        # With one run, the arguments are taken to be fixed, and the rest to grow with the value.
        slope = max(slopes, default=(needed[nearest] - sized[nearest].argument_bytes) / nearest)
        return nearest + (limit - needed[nearest]) / slope if slope > 0 else None
