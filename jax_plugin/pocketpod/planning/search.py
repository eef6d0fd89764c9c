"""Finds the largest value that fits, in few runs.

Memory grows about linearly with a batch size or a length, so two runs predict the answer, and two
more confirm it. Where the predictions stall, the search gallops and bisects instead. A value that
fails says nothing of memory: it is taken to be either indivisible by something, or past a limit of
the script's own.
"""

import bisect
import dataclasses
import math
from collections.abc import Sequence

from pocketpod.planning.measurement import Measurement

# After this many runs that predictions have chosen, every other run bisects.
_PREDICTED_RUNS = 5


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

    def next_value(self) -> int | None:
        """Returns the value to try next, or None if the search is over."""
        if not self.tried:
            return self.values[0] if self.start is None else self.start
        if not self._with("fits") and not self._with("too-big"):
            return next((each for each in self._round_values() if each not in self.tried), None)
        values, bounds = self._untangle_failures()
        above = [each for each in bounds if self.largest is None or each > self.largest]
        below = [each for each in self.tried if each in values and each < min(above, default=0)]
        floor = max(below, default=None) if self.largest is None else self.largest
        low = 0 if floor is None else bisect.bisect_right(values, floor)
        high = bisect.bisect_left(values, min(above)) if above else len(values)
        while low < high and values[low] in self.tried:
            low += 1
        if low >= high:
            return self._neighbour()
        index = self._choose(values, low, high - 1, is_bounded=bool(above))
        return next(values[i] for i in range(index, low - 1, -1) if values[i] not in self.tried)

    def _with(self, outcome: str) -> list[int]:
        return [value for value, each in self.tried.items() if each.outcome == outcome]

    def _round_values(self) -> list[int]:
        """Returns the few values to try while all have failed, as they do in a broken script."""
        first, last = self.values[0], self.values[-1]
        for_each_device = -(-first // self.devices) * self.devices
        power_of_two = 1 << max(last.bit_length() - 1, 0)
        second = self.values[min(1, len(self.values) - 1)]
        rounder = [each for each in (for_each_device, power_of_two) if each in self.values]
        return [*dict.fromkeys([first, *rounder, last, second])][:3]

    def _untangle_failures(self) -> tuple[Sequence[int], list[int]]:
        """Returns the values that are worth trying, and those that bound the search from above."""
        failed, too_big = self._with("failed"), self._with("too-big")
        ran = math.gcd(*too_big, *self._with("fits"))
        if failed and isinstance(self.values, range) and self.values.step == 1:
            divisors = (each for each in range(1, self.devices + 1) if self.devices % each == 0)
            units = {each << shift for each in divisors for shift in range(ran.bit_length())}
            for unit in sorted(units):
                if ran % unit == 0 and all(each % unit for each in failed):
                    first = -(-self.values[0] // unit) * unit
                    return range(first, self.values.stop, unit), too_big
        return self.values, too_big + (failed if self.largest is not None else [])

    def _neighbour(self) -> int | None:
        """Returns one of the two values after the largest, since either may have been skipped."""
        if self.largest is None:
            return None
        after = bisect.bisect_right(self.values, self.largest)
        for value in self.values[after : after + 2]:
            if value not in self.tried:
                return value
            if self.tried[value].outcome == "too-big":
                break
        return None

    def _choose(self, values: Sequence[int], low: int, high: int, *, is_bounded: bool) -> int:
        """Returns an index from `low` to `high`."""
        middle, predicted = (low + high + 1) // 2, self._predict()
        *_, last = outcomes = [each.outcome for each in self.tried.values()]
        is_overdue = len(outcomes) >= _PREDICTED_RUNS and len(outcomes) % 2 == 1
        if is_bounded and (predicted is None or is_overdue or last == "failed"):
            return middle
        if predicted is None:
            predicted = 4 * max(values[low], 1)
        index = min(max(bisect.bisect_right(values, predicted) - 1, low), high)
        # Each further prediction that misses on the same side doubles the least stride.
        misses = next((i for i, it in enumerate(outcomes[:0:-1]) if it != last), len(outcomes) - 1)
        stride = 2 ** max(misses - 2, 0) - 1
        if last == "fits":
            return max(index, min(low + stride, middle))
        return min(index, max(high - stride, middle))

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
        slopes = [(needed[x] - needed[nearest]) / (x - nearest) for x in others]
        # With one run, the arguments are taken to be fixed, and the rest to grow with the value.
        slope = max(slopes, default=(needed[nearest] - sized[nearest].argument_bytes) / nearest)
        return nearest + (limit - needed[nearest]) / slope if slope > 0 else None
