"""The combinations of a pod and values that a plan tries."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from pocketpod.config import SettingError
from pocketpod.planning import pods
from pocketpod.planning.pods import Pod

MAX_CANDIDATES = 10_000


@dataclasses.dataclass(frozen=True)
class Point:
    """A pod, and a value for each name."""

    pod: Pod
    values: Mapping[str, object]

    @property
    def names(self) -> dict[str, object]:
        """All that a name can stand for, in an argument or in the work."""
        return {**self.pod.facts, **self.values}

    @property
    def label(self) -> str:
        return " ".join([self.pod.label, *(f"{k}={v}" for k, v in self.values.items())])

    def with_value(self, name: str, value: object) -> "Point":
        return Point(self.pod, {**self.values, name: value})


@dataclasses.dataclass(frozen=True)
class Space:
    pods: Sequence[Pod]
    varied: Mapping[str, Sequence[object]]
    searched: str | None
    """The name whose largest value that fits is looked for, if there is one."""
    searched_values: Sequence[int]

    @classmethod
    def of(
        cls,
        topologies: Iterable[str],
        slices: Sequence[int],
        varied: Mapping[str, Sequence[object]],
        largest: Mapping[str, Iterable[int]],
    ) -> Self:
        """Returns the space, or raises a SettingError that says what is wrong with it."""
        if len(largest) > 1:
            raise SettingError(
                f"Only one value can be made the largest, and not {' and '.join(largest)}. Vary "
                "the others."
            )
        searched = next(iter(largest), None)
        if searched in varied:
            raise SettingError(f"{searched} cannot be both varied and made the largest.")
        ascending = _ascending(searched, largest[searched]) if searched else ()
        for name, values in {**varied, **dict.fromkeys(largest, ascending)}.items():
            if name in pods.FACTS:
                raise SettingError(f"{name} is given by the pod, so it cannot be a value's name.")
            if not values:
                raise SettingError(f"{name} has no values.")
        if min(slices, default=0) < 1:
            raise SettingError("A pod has one slice or more.")
        names = pods.names_in(topologies)
        refuse_too_many(len(names) * len(slices) * math.prod(map(len, varied.values())))
        return cls(pods.combine(names, slices), varied, searched, ascending)

    @property
    def names(self) -> list[str]:
        return [*self.varied, *filter(None, [self.searched])]

    def points(self) -> Iterator[Point]:
        """Yields each combination, without a value for `searched`."""
        for pod, *values in itertools.product(self.pods, *self.varied.values()):
            assert isinstance(pod, Pod)
            yield Point(pod, dict(zip(self.varied, values, strict=True)))


def refuse_too_many(candidates: int) -> None:
    if candidates > MAX_CANDIDATES:
        raise SettingError(
            f"A plan has at most {MAX_CANDIDATES:,} candidates, and this one has {candidates:,} or "
            "more. Vary fewer values, or search for the largest of one in place of listing them."
        )


def _ascending(name: str, values: Iterable[int]) -> Sequence[int]:
    if isinstance(values, tuple) and len(values) == 2:
        raise SettingError(
            f"{values} may be the bounds of {name} or its only values. Give a range, or a list."
        )
    if isinstance(values, range):
        return values if values.step > 0 else values[::-1]
    try:
        return sorted(set(map(operator.index, values)))
    except TypeError:
        raise SettingError(f"The largest {name} is chosen from whole numbers.") from None
