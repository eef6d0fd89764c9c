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

    @classmethod
    def from_labels(cls, labels: npt.NDArray[Any]) -> Self:
        """Returns the groups of devices with the same label. All must be of one size."""
        return cls(np.argsort(labels, kind="stable").reshape(len(np.unique(labels)), -1))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplicaGroups) and np.array_equal(self.members, other.members)

    def __hash__(self) -> int:
        return hash(self.members.tobytes())

    @property
    def is_full(self) -> bool:
        """Whether all groups are of one size."""
        return self.members.size == len(self.group)

    @property
    def size(self) -> int:
        return int(self.members.shape[1])

    @property
    def leader(self) -> Indices:
        """For each device, the first device of its group."""
        return indices(self.members[self.group, 0])

    def agree_on(self, classes: ReplicaClasses) -> bool:
        """Returns whether the devices of each group hold the same value."""
        return classes.count == 1 or np.array_equal(classes.class_of[self.leader], classes.class_of)

    def after(self, first: "ReplicaGroups") -> "ReplicaGroups | None":
        """Returns the groups of one sum that equals a sum over `first` and then one over these."""
        if not (self.is_full and first.is_full):
            return None
        summed = np.unique(np.sort(first.group[self.members]), axis=0)
        if summed.size != len(first.members) or summed.size != len(np.unique(summed)):
            return None
        return ReplicaGroups(first.members[summed].reshape(len(summed), -1))

    def beyond(self, first: "ReplicaGroups") -> "ReplicaGroups | None":
        """Returns the groups of the sum that completes one over `first` to one over these."""
        if self == first:
            return ReplicaGroups(np.arange(len(self.group))[:, None])
        is_nested = np.array_equal(self.group[first.leader], self.group)
        if not (self.is_full and first.is_full and is_nested):
            return None
        return ReplicaGroups.from_labels(self.group * first.size + first.position)

    def deduplicate(self, classes: ReplicaClasses) -> tuple[Indices, ReplicaClasses]:
        """Returns the groups that hold distinct values, and classes that map devices to those."""
        if classes not in self._deduplicated:
            held = np.where(self.members >= 0, classes.class_of[self.members], -1)
            alike = ReplicaClasses.from_labels(_number(row.tobytes() for row in held)[self.group])
            self._deduplicated[classes] = self.members[self.group[alike.representatives]], alike
        return self._deduplicated[classes]
