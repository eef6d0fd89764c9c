"""Implements the ops that move data between devices as array ops on one device."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import Indices, ReplicaClasses, ReplicaGroups, indices
from pocketpod.executors.fold.per_device import PerDeviceValue
from pocketpod.executors.fold.transposes import transpose


class Exchange(abc.ABC):
    """An op whose result on a device depends on other devices, or on that device's position.

    Exchanges are the collectives, the slicing of a shard_map's operands into shards, and the
    gathering of its results into global arrays.
    """

    @property
    def peers(self) -> Indices | None:
        """For each device, a peer that must take part if it does, or None if no device waits."""
        return None

    @abc.abstractmethod
    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        """Returns the replica classes of the result, given those of the operand."""

    @abc.abstractmethod
    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        """Emits the exchange and returns its result. `classes` are the operand's."""


@dataclasses.dataclass(frozen=True, eq=False)
class Convert(Exchange):
    """Each device keeps its own value. This is what is left where an exchange has moved away."""

    element: ir.Type

    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        return operand

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        return PerDeviceValue(ops.convert(operand.array, self.element), operand.rows)


@dataclasses.dataclass(frozen=True, eq=False)
class GroupedExchange(Exchange):
    groups: ReplicaGroups

    @property
    def peers(self) -> Indices:
        return self.groups.leader

    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        return self.groups.deduplicate(operand)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class AllGather(GroupedExchange):
    """Each device gets the shards of its group, laid out as the tiles of `grid`."""

    grid: Sequence[int]

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        members, alike = self.groups.deduplicate(classes)
        return PerDeviceValue.stack(untile(operand.at(members), self.grid), alike.class_of)


@dataclasses.dataclass(frozen=True, eq=False)
class AllSlice(Exchange):
    """Each device cuts its own value into `grid`, and keeps the tile that `tiles` names for it."""

    tiles: Indices
    grid: Sequence[int]

    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        return operand | ReplicaClasses.from_labels(self.tiles)

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        if math.prod(self.grid) == 1:
            return operand
        stack, rows = operand.as_stack(len(self.tiles))
        tiled = tile(stack, self.grid)
        count, per_row, *shard = ops.dims_of(tiled)
        return PerDeviceValue(
            ops.reshape(tiled, [count * per_row, *shard]), rows * per_row + self.tiles
        )


@dataclasses.dataclass(frozen=True, eq=False)
class AllToAll(GroupedExchange):
    split_axis: int
    concat_axis: int

    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        return super().classes(operand) | ReplicaClasses.from_labels(self.groups.position)

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        members, alike = self.groups.deduplicate(classes)
        count, size, rank = len(members), self.groups.size, len(operand.dims)
        sent = tile(operand.at(members.ravel()), along(self.split_axis, size, rank))
        chunk = ops.dims_of(sent)[2:]
        by_sender = ops.reshape(sent, [count, size, size, *chunk])
        by_receiver = transpose(by_sender, [0, 2, 1, *range(3, 3 + rank)])
        received = ops.reshape(by_receiver, [count * size, size, *chunk])
        joined = untile(received, along(self.concat_axis, size, rank))
        return PerDeviceValue.stack(joined, alike.class_of * size + self.groups.position)


@dataclasses.dataclass(frozen=True, eq=False)
class CollectivePermute(Exchange):
    """A permute changes only the mapping from devices to rows, and moves no data."""

    sources: Indices
    """The device that each device receives from, or -1 for a device that gets zeros."""

    @property
    def peers(self) -> Indices:
        return indices(np.where(self.sources < 0, np.arange(len(self.sources)), self.sources))

    def classes(self, operand: ReplicaClasses) -> ReplicaClasses:
        return ReplicaClasses.from_labels(self._received(operand.class_of, -1))

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        stack, rows = operand.as_stack(len(self.sources))
        count = ops.dims_of(stack)[0]
        if self.sources.min() < 0:
            nothing = ops.zeros([1, *operand.dims], stack.type.element_type)
            stack = ops.concatenate([stack, nothing])
        return PerDeviceValue.stack(stack, self._received(rows, count))

    def _received(self, sent: Indices, otherwise: int) -> Indices:
        return indices(np.where(self.sources < 0, otherwise, sent[self.sources]))


def along(axis: int, count: int, rank: int) -> list[int]:
    """Returns the grid that cuts `axis` into `count` tiles, and leaves the other axes whole."""
    return [count if i == axis else 1 for i in range(rank)]


def tile(stack: Value, grid: Sequence[int]) -> Value:
    """Cuts each row of `stack` into `grid`, from [rows, *dims] to [rows, tiles, *shard]."""
    count, *dims = ops.dims_of(stack)
    shard = [length // tile_count for length, tile_count in zip(dims, grid, strict=True)]
    cut = ops.reshape(stack, [count, *np.column_stack([grid, shard]).ravel()])
    end = 1 + 2 * len(grid)
    ordered = transpose(cut, [0, *range(1, end, 2), *range(2, end, 2)])
    return ops.reshape(ordered, [count, math.prod(grid), *shard])


def untile(tiles: Value, grid: Sequence[int]) -> Value:
    """Reverses `tile`, from [rows, tiles, *shard] to [rows, *dims]."""
    count, _, *shard = ops.dims_of(tiles)
    order = 1 + np.arange(2 * len(grid)).reshape(2, -1).T.ravel()
    cut = transpose(ops.reshape(tiles, [count, *grid, *shard]), [0, *order])
    return ops.reshape(cut, [count, *np.multiply(grid, shard)])
