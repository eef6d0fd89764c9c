"""Turns a small matrix product on each device into one large product."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compiler.replica_classes import Indices, ReplicaClasses, indices
from pocketpod.executors.fold import convolutions, ops, reductions
from pocketpod.executors.fold.graph import Node
from pocketpod.executors.fold.ops import Value
from pocketpod.executors.fold.per_device import PerDeviceValue

KINDS = ("dot", "dot_general")


@dataclasses.dataclass(frozen=True)
class _Side:
    """An operand, with its batch and its contracting dimensions."""

    array: Value
    batch: Sequence[int]
    contracted: Sequence[int]

    def behind(self, array: Value, *, contracted: bool = False) -> Self:
        """For an `array` with one or two new dimensions. The first is a batch dimension."""
        shift = len(ops.dims_of(array)) - len(ops.dims_of(self.array))
        return type(self)(
            array,
            [0, *(axis + shift for axis in self.batch)],
            [1] * contracted + [axis + shift for axis in self.contracted],
        )

    @property
    def free_dims(self) -> list[int]:
        used = {*self.batch, *self.contracted}
        return [length for i, length in enumerate(ops.dims_of(self.array)) if i not in used]


def _sides(node: Node) -> tuple[_Side, _Side]:
    left, right = node.op.operands
    if node.kind == "dot":
        return _Side(left, [], [len(ops.dims_of(left)) - 1]), _Side(right, [], [0])
    listed = stablehlo.DotDimensionNumbers(node.op.attributes["dot_dimension_numbers"])
    return (
        _Side(left, listed.lhs_batching_dimensions, listed.lhs_contracting_dimensions),
        _Side(right, listed.rhs_batching_dimensions, listed.rhs_contracting_dimensions),
    )


def _product(node: Node, left: _Side, right: _Side, element: ir.Type) -> Value:
    kept = ("algorithm", "precision_config")
    attributes = {name: node.op.attributes[name] for name in kept if name in node.op.attributes}
    attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(
        list(left.batch), list(right.batch), list(left.contracted), list(right.contracted)
    )
    batch = [ops.dims_of(left.array)[axis] for axis in left.batch]
    result = ops.tensor([*batch, *left.free_dims, *right.free_dims], element)
    return ops.create("dot_general", result, [left.array, right.array], **attributes)


def _sharers(shared: ReplicaClasses, slots: ReplicaClasses) -> Indices:
    """A device for each of `slots`, in rows whose devices have the same slot in `shared`."""
    labels = shared.of[slots.first]
    if np.ptp(np.bincount(labels)) > 0:
        return slots.first[:, None]
    return slots.first[np.argsort(labels, kind="stable")].reshape(shared.count, -1)


def batched(
    node: Node, operands: Sequence[PerDeviceValue], slots: ReplicaClasses
) -> list[PerDeviceValue]:
    """One operand, as a rule the weights, is not repeated for the devices that share it."""
    saved = [math.prod(var.dims) * slots.count - var.elements for var in node.operands]
    shared = int(saved[1] >= saved[0])
    devices = _sharers(node.operands[shared].slots, slots)
    left, right = (
        side.behind(operand.at(devices[:, 0] if i == shared else devices))
        for i, (side, operand) in enumerate(zip(_sides(node), operands, strict=True))
    )
    result = node.results[0]
    product = _product(node, left, right, result.element)
    sharers = len(left.batch) + (len(left.free_dims) if shared == 0 else 0)
    rest = [axis for axis in range(1, len(result.dims) + 2) if axis != sharers]
    stack = ops.reshape(ops.transpose(product, [0, sharers, *rest]), [slots.count, *result.dims])
    row_of_slot = np.argsort(slots.of[devices.ravel()])
    return [PerDeviceValue(stack, indices(row_of_slot[slots.of]))]


def summed(
    dot: Node, operands: Sequence[PerDeviceValue], after: Sequence[Node], total: Node
) -> PerDeviceValue:
    """The psum `total` of a product, as one product that contracts over the devices too.

    This is how a weight's gradient is summed without ever holding one for each device. `after` are
    the transposes, reshapes and conversions that lead from the one to the other.
    """
    assert isinstance(total.exchange, reductions.Reduce)
    terms = reductions.terms(total.exchange.groups, dot.results[0].slots)
    if dot.kind == convolutions.KIND:
        sums = convolutions.summed(dot, operands, terms.devices)
    else:
        left, right = (
            side.behind(operand.at(terms.devices), contracted=True)
            for side, operand in zip(_sides(dot), operands, strict=True)
        )
        sums = _product(dot, left, right, reductions.accumulator(dot.results[0].element))
    for node in after:
        if node.kind == "transpose":
            order = ir.DenseI64ArrayAttr(node.op.attributes["permutation"])
            sums = ops.transpose(sums, [0, *(axis + 1 for axis in order)])
        sums = ops.reshape(sums, [len(terms.devices), *node.results[0].dims])
    return terms.finish(sums, total.results[0].element)
