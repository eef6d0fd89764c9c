"""Describes which devices hold the same value, and which devices share a collective."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int32]


def indices(values: npt.ArrayLike) -> Indices:
    return np.asarray(values, np.int32, order="C")


@dataclasses.dataclass(frozen=True)
class ReplicaClasses:
    """A partition of a program's devices into classes that are known to hold the same value.

    Classes are numbered in the order of their first devices, so equal partitions compare equal.
    """

    key: bytes = dataclasses.field(repr=False)

    @classmethod
    def from_labels(cls, labels: npt.NDArray[Any]) -> Self:
        """Returns the partition in which devices with the same label share a class."""
        _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
        return cls(indices(np.argsort(np.argsort(first))[inverse]).tobytes())

    @classmethod
    def replicated(cls, devices: int) -> Self:
        return cls.from_labels(np.zeros(devices))

    @classmethod
    def varying(cls, devices: int) -> Self:
        return cls.from_labels(np.arange(devices))

    @functools.cached_property
    def class_of(self) -> Indices:
        """The index of each device's class."""
        return np.frombuffer(self.key, np.int32)

    @functools.cached_property
    def representatives(self) -> Indices:
        """The first device of each class."""
        return indices(np.unique(self.class_of, return_index=True)[1])

    @property
    def count(self) -> int:
        return len(self.representatives)

    def __or__(self, other: "ReplicaClasses") -> "ReplicaClasses":
        """Returns the classes of a value that is computed from two values with these classes."""
        if other.count == 1 or self == other:
            return self
        return other if self.count == 1 else _join(self, other)

    def refines(self, other: "ReplicaClasses") -> bool:
        return self | other == self


@functools.lru_cache(maxsize=256)
def _join(a: ReplicaClasses, b: ReplicaClasses) -> ReplicaClasses:
    return ReplicaClasses.from_labels(a.class_of.astype(np.int64) * b.count + b.class_of)


def _number(items: Iterable[Hashable]) -> Indices:
    """Numbers the items in the order of first appearance, so equal items get equal numbers."""
    numbers: dict[Hashable, int] = {}
    return indices([numbers.setdefault(item, len(numbers)) for item in items])


class ReplicaGroups:
    """The devices of a collective, as a matrix with a row for each group. Short rows end in -1."""

    def __init__(self, members: npt.ArrayLike) -> None:
        self.members = indices(members)
        rows, columns = np.nonzero(self.members >= 0)
        by_device = np.argsort(self.members[rows, columns])
        self.group = indices(rows[by_device])
        """The row of each device in `members`."""
        self.position = indices(columns[by_device])
        """The column of each device in `members`."""
        self._deduplicated: dict[ReplicaClasses, tuple[Indices, ReplicaClasses]] = {}

    @property
    def size(self) -> int:
        return int(self.members.shape[1])

    @property
    def leader(self) -> Indices:
        """For each device, the first device of its group."""
        return indices(self.members[self.group, 0])

    def deduplicate(self, classes: ReplicaClasses) -> tuple[Indices, ReplicaClasses]:
        """Returns the groups that hold distinct values, and classes that map devices to those."""
        if classes not in self._deduplicated:
            held = np.where(self.members >= 0, classes.class_of[self.members], -1)
            alike = ReplicaClasses.from_labels(_number(row.tobytes() for row in held)[self.group])
            self._deduplicated[classes] = self.members[self.group[alike.representatives]], alike
        return self._deduplicated[classes]
