"""Says which run a plan needs next, and keeps the results. It does not care how a run is made."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from pocketpod.planning.measurement import Measurement, checked, has_matrices
from pocketpod.planning.search import LargestSearch
from pocketpod.planning.space import Point, Space


@dataclasses.dataclass(eq=False)
class Combination:
    """One row of the plan, which takes one run or a search."""

    number: int
    point: Point
    searched: str | None
    search: LargestSearch
    """The search for the largest value. A plan without one searches the single value 0."""
    is_done: bool = False

    def point_at(self, value: int) -> Point:
        return self.point.with_value(self.searched, value) if self.searched else self.point


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One run that a combination waits for."""

    combination: Combination
    value: int

    @property
    def point(self) -> Point:
        return self.combination.point_at(self.value)


class Sweep:
    def __init__(
        self,
        space: Space,
        points: Iterable[Point],
        known: Callable[[Point], Mapping[int, Measurement]] = lambda _: {},
    ) -> None:
        """`known` returns the results that an earlier plan has left for a combination."""
        self.space = space
        values = space.searched_values if space.searched else [0]
        self.combinations = [
            Combination(i, each, space.searched, LargestSearch(values, each.pod.devices))
            for i, each in enumerate(points)
        ]
        self.done = self.reused_runs = 0
        self._waiting = collections.deque[Combination]()
        self._answers: dict[object, int] = {}
        earlier = {each: known(each.point) for each in self.combinations}
        self._step = _repeated_step(it for results in earlier.values() for it in results.values())
        """The name of a step with products that some run has repeated, once there is one."""
        for each in reversed(self.combinations):
            for value, result in earlier[each].items():
                if value in values and checked(result, self._step).outcome != "failed":
                    each.search.tried[value] = result
            self.reused_runs += len(each.search.tried)
            self._advance(each)

    def take(self) -> Trial | None:
        """Returns a trial that can start now. Searches that are under way come first."""
        if not self._waiting:
            return None
        combination = self._waiting.popleft()
        search = combination.search
        if not search.tried:
            answers = (self._answers.get(key) for key in _similarities(combination.point))
            search.start = next((each for each in answers if each is not None), None)
        value = search.next_value()
        assert value is not None
        return Trial(combination, value)

    def put_back(self, trial: Trial) -> None:
        self._waiting.appendleft(trial.combination)

    def record(self, trial: Trial, measurement: Measurement) -> None:
        trial.combination.search.tried[trial.value] = measurement
        self._advance(trial.combination)

    def finished(self) -> list[Combination]:
        """Returns the combinations that are done, with their results held to all that is known."""
        for each in self.combinations:
            self._check(each.search.tried)
        return [each for each in self.combinations if each.is_done]

    def _check(self, tried: dict[int, Measurement]) -> None:
        self._step = self._step or _repeated_step(tried.values())
        tried |= {value: checked(each, self._step) for value, each in tried.items()}

    def _advance(self, combination: Combination) -> None:
        search = combination.search
        self._check(search.tried)
        if search.next_value() is not None:
            self._waiting.appendleft(combination)
            return
        combination.is_done = True
        self.done += 1
        if search.largest is not None:
            self._answers |= dict.fromkeys(_similarities(combination.point), search.largest)


def _repeated_step(results: Iterable[Measurement]) -> str | None:
    return next((each.step for each in results if each.is_repeated and has_matrices(each)), None)


def _similarities(point: Point) -> Iterator[object]:
    """Yields keys that combinations with a like answer share, those of the most alike first."""
    values = [*map(repr, point.values.values())]
    yield point.pod.chip, *values
    for i in range(len(values)):
        yield point.pod, *values[:i], None, *values[i + 1 :]
