"""Merges the devices' small dots into one large dot."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import Indices, ReplicaClasses, indices
from pocketpod.executors.fold import reductions
from pocketpod.executors.fold.graph import Node
from pocketpod.executors.fold.per_device import PerDeviceValue
from pocketpod.executors.fold.transposes import transpose

KINDS = ("dot", "dot_general")


@dataclasses.dataclass(frozen=True)
class _DotOperand:
    """An operand, with its batch and its contracting dimensions."""

    array: Value
    batch: Sequence[int]
    contracted: Sequence[int]

    def at(self, value: PerDeviceValue, devices: Indices) -> Self:
        """Returns the shards of `devices`, whose axes become batch, free and contracting ones."""
        return type(self)(
            value.at(devices),
            [0, *(axis + 3 for axis in self.batch)],
            [2, *(axis + 3 for axis in self.contracted)],
        )

    @property
    def free(self) -> list[int]:
        used = {*self.batch, *self.contracted}
        return [axis for axis in range(len(ops.dims_of(self.array))) if axis not in used]

    def lengths(self, axes: Sequence[int]) -> list[int]:
        return [ops.dims_of(self.array)[axis] for axis in axes]

    def as_matrices(self) -> Self:
        """Merges the dimensions of each kind, since XLA would transpose any other form of dot."""
        last = max((i for i, n in enumerate(ops.dims_of(self.array)) if n > 1), default=0)
        ends_free = last in self.free
        parts = [self.contracted, self.free] if ends_free else [self.free, self.contracted]
        ordered = transpose(self.array, [*self.batch, *parts[0], *parts[1]])
        count = math.prod(self.lengths(self.batch))
        batch = [] if count == 1 else [count]
        merged = ops.reshape(ordered, [*batch, *(math.prod(self.lengths(part)) for part in parts)])
        return type(self)(merged, range(len(batch)), [len(batch) + (not ends_free)])


def _dot_operands(node: Node) -> tuple[_DotOperand, _DotOperand]:
    lhs, rhs = node.op.operands
    if node.kind == "dot":
        return _DotOperand(lhs, [], [len(ops.dims_of(lhs)) - 1]), _DotOperand(rhs, [], [0])
    listed = stablehlo.DotDimensionNumbers(node.op.attributes["dot_dimension_numbers"])
    return (
        _DotOperand(lhs, listed.lhs_batching_dimensions, listed.lhs_contracting_dimensions),
        _DotOperand(rhs, listed.rhs_batching_dimensions, listed.rhs_contracting_dimensions),
    )


def _dot_general(node: Node, lhs: _DotOperand, rhs: _DotOperand, element: ir.Type) -> Value:
    dims = _result_dims(lhs, rhs)
    lhs, rhs = lhs.as_matrices(), rhs.as_matrices()
    kept = ("algorithm", "precision_config")
    attributes = {name: node.op.attributes[name] for name in kept if name in node.op.attributes}
    attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(
        list(lhs.batch), list(rhs.batch), list(lhs.contracted), list(rhs.contracted)
    )
    result = ops.tensor(_result_dims(lhs, rhs), element)
    return ops.reshape(
        ops.create("dot_general", result, [lhs.array, rhs.array], **attributes), dims
    )


def _result_dims(lhs: _DotOperand, rhs: _DotOperand) -> list[int]:
    return [*lhs.lengths(lhs.batch), *lhs.lengths(lhs.free), *rhs.lengths(rhs.free)]


def _as_product(lhs: Indices, rhs: Indices) -> Indices | None:
    """Arranges the positions of two lists of labels in a grid, if they fill one.

    In the grid, `lhs` does not change along the last axis, nor `rhs` along the middle one.
    """
    batch = np.full(lhs.max() + 1, len(rhs))
    np.minimum.at(batch, lhs, rhs)
    count, lhs_count, rhs_count = (len(np.unique(labels)) for labels in (batch, lhs, rhs))
    shape = count, lhs_count // count, rhs_count // count
    if math.prod(shape) != len(lhs):
        return None
    grid = np.lexsort((rhs, lhs, batch[lhs])).reshape(shape)
    fits = np.all(lhs[grid] == lhs[grid[:, :, :1]]) and np.all(rhs[grid] == rhs[grid[:, :1]])
    return indices(grid) if fits else None


def _arrange(node: Node, devices: Indices) -> Indices:
    """Arranges the rows of `devices` so that those that share an operand need no copies of it."""
    lhs, rhs = (
        indices(np.unique(var.classes.class_of[devices], axis=0, return_inverse=True)[1].ravel())
        for var in node.operands
    )
    distinct = indices(range(len(devices)))
    is_lhs_larger = math.prod(node.operands[0].dims) > math.prod(node.operands[1].dims)
    for labels in (lhs, rhs), (lhs, distinct) if is_lhs_larger else (distinct, rhs):
        if (grid := _as_product(*labels)) is not None:
            return grid
    return distinct[:, None, None]


def _merged(
    node: Node, operands: Sequence[PerDeviceValue], devices: Indices, element: ir.Type
) -> tuple[Value, Indices]:
    """Returns a stack of the sums over each row of `devices`, and where each row's sum is in it."""
    grid = _arrange(node, devices)
    lhs, rhs = _dot_operands(node)
    lhs, rhs = lhs.at(operands[0], devices[grid[:, :, 0]]), rhs.at(operands[1], devices[grid[:, 0]])
    dims, own = node.results[0].dims, [0, len(lhs.batch), len(lhs.batch) + len(lhs.free)]
    order = [*own, *(axis for axis in range(len(dims) + 3) if axis not in own)]
    dot = transpose(_dot_general(node, lhs, rhs, element), order)
    return ops.reshape(dot, [grid.size, *dims]), indices(np.argsort(grid.ravel()))


def batched(
    node: Node, operands: Sequence[PerDeviceValue], classes: ReplicaClasses
) -> list[PerDeviceValue]:
    stack, rows = _merged(node, operands, classes.representatives[:, None], node.results[0].element)
    return [PerDeviceValue(stack, rows[classes.class_of])]


def summed(node: Node, operands: Sequence[PerDeviceValue], devices: Indices) -> Value:
    """Returns the sum over each row of `devices`, as one dot that also contracts over those."""
    element = reductions.accumulator(node.results[0].element)
    return ops.take(*_merged(node, operands, devices, element))


def copies(node: Node, devices: Indices) -> list[int]:
    """Returns how many shards of each operand `summed` needs."""
    grid = _arrange(node, devices)
    return [devices[grid[:, :, 0]].size, devices[grid[:, 0]].size]
