"""Runs an op for all replica classes at once by giving it a leading dimension, as vmap does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import convolutions, dots
from pocketpod.executors.fold.graph import Node
from pocketpod.executors.fold.per_device import PerDeviceValue
from pocketpod.executors.fold.transposes import move_axis

Rule = Callable[[Node, Sequence[PerDeviceValue], ReplicaClasses], list[PerDeviceValue]]

_ELEMENTWISE = """
    abs add and atan2 bitcast_convert cbrt ceil compare complex convert cosine count_leading_zeros
    divide exponential exponential_minus_one floor imag is_finite log log_plus_one logistic maximum
    minimum multiply negate not or popcnt power real reduce_precision remainder reshape
    round_nearest_afz round_nearest_even rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor
"""
INTERLEAVED_KINDS = frozenset(
    (*_ELEMENTWISE.split(), "clamp", "dynamic_slice", "dynamic_update_slice", "select")
) - {"bitcast_convert", "reshape"}
"""These ops can have the new dimension at a result's `class_axis`. For all others it is first."""
# For each op, its attribute that lists dimensions, and the prefix that the new dimension adds.
_DIMENSIONS: dict[str, tuple[str, list[int]]] = {
    "broadcast_in_dim": ("broadcast_dimensions", [0]),
    "reduce": ("dimensions", []),
    "reverse": ("dimensions", []),
    "transpose": ("permutation", [0]),
}
_PADDINGS = ("edge_padding_low", "edge_padding_high", "interior_padding")


def applies_to(node: Node) -> bool:
    if node.kind not in _RULES or node.captured or node.has_effects:
        return False
    if node.kind == convolutions.KIND:
        return convolutions.shares_kernel(node)
    return all(var.classes.count == 1 for var in node.operands[_batched_operand_count(node) :])


def apply(
    node: Node, operands: Sequence[PerDeviceValue], classes: ReplicaClasses
) -> list[PerDeviceValue]:
    return _RULES[node.kind](node, operands, classes)


def _batched_operand_count(node: Node) -> int:
    """Returns how many leading operands get the new dimension. The others must stay scalars."""
    return len(node.operands) // 2 if node.kind in ("pad", "reduce") else len(node.operands)


def _class_axis(node: Node) -> int:
    """Returns the dimension of the batched op that runs over the replica classes."""
    return node.results[0].class_axis if node.kind in INTERLEAVED_KINDS else 0


def _inserted(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    return [*items[:axis], item, *items[axis:]]


def _clone_batched(
    node: Node, operands: Sequence[Value], classes: ReplicaClasses, **attributes: ir.Attribute
) -> list[PerDeviceValue]:
    axis = _class_axis(node)
    op = ops.clone(node.op, [move_axis(operand, 0, axis) for operand in operands])
    for name, attribute in attributes.items():
        op.attributes[name] = attribute
    for result, var in zip(op.results, node.results, strict=True):
        result.set_type(ops.tensor(_inserted(var.dims, axis, classes.count), var.element))
    return [PerDeviceValue(move_axis(x, axis, 0), classes.class_of) for x in op.results]


def _default_rule(
    node: Node, operands: Sequence[PerDeviceValue], classes: ReplicaClasses
) -> list[PerDeviceValue]:
    def prefixed(name: str, first: Sequence[int], shift: int = 0) -> ir.Attribute:
        listed: Any = node.op.attributes[name]
        return ops.numbers([*first, *(value + shift for value in listed)])

    attributes: dict[str, ir.Attribute] = {}
    if node.kind in _DIMENSIONS:
        name, first = _DIMENSIONS[node.kind]
        attributes[name] = prefixed(name, first, shift=1)
    elif node.kind in ("concatenate", "sort"):
        axis = ir.IntegerAttr(node.op.attributes["dimension"]).value
        attributes["dimension"] = ops.number(axis % len(node.results[0].dims) + 1)
    elif node.kind == "pad":
        attributes = {name: prefixed(name, [0]) for name in _PADDINGS}
    elif node.kind == "slice":
        full_range = {"start_indices": 0, "limit_indices": classes.count, "strides": 1}
        attributes = {name: prefixed(name, [value]) for name, value in full_range.items()}
    count = _batched_operand_count(node)
    values = [x.store(classes) if i < count else x.at(0) for i, x in enumerate(operands)]
    if node.kind in ("clamp", "select"):  # Some of their operands may be scalars.
        dims = [classes.count, *node.results[0].dims]
        values = [ops.broadcast_trailing(value, dims) for value in values]
    return _clone_batched(node, values, classes, **attributes)


def _barrier(
    node: Node, operands: Sequence[PerDeviceValue], _: ReplicaClasses
) -> list[PerDeviceValue]:
    arrays = [operand.array for operand in operands]
    op = ir.Operation.create(node.op.name, [array.type for array in arrays], arrays)
    return [PerDeviceValue(array, x.rows) for array, x in zip(op.results, operands, strict=True)]


def _start_vectors(starts: Sequence[PerDeviceValue], rows: Any, classes: ReplicaClasses) -> Value:
    """Returns a matrix that has, for each replica class, its row and then its start indices."""
    columns = [ops.constant(rows), *(start.store(classes) for start in starts)]
    return ops.concatenate([ops.reshape(_as_index(c), [classes.count, 1]) for c in columns], axis=1)


def _as_index(start: Value) -> Value:
    # A huge index must not turn negative.
    if start.type.element_type == ir.IntegerType.get_unsigned(64):
        highest = ops.convert(ops.constant(2**62, np.int64), start.type.element_type)
        start = ops.elementwise("minimum", start, ops.broadcast(highest, ops.dims_of(start)))
    return ops.convert(start, ops.integer(64))


def _dynamic_slice(
    node: Node, operands: Sequence[PerDeviceValue], classes: ReplicaClasses
) -> list[PerDeviceValue]:
    (array, *starts), sizes = operands, node.results[0].dims
    stack, rows = array.as_stack(len(classes.class_of))
    if any(var.classes.count > 1 for var in node.operands[1:]):
        vectors = _start_vectors(starts, rows[classes.representatives], classes)
        return [PerDeviceValue(ops.gather(stack, vectors, sizes), classes.class_of)]
    axis = _class_axis(node)
    dims = _inserted(sizes, axis, ops.dims_of(stack)[0])
    result = ops.tensor(dims, node.results[0].element)
    arguments = [move_axis(stack, 0, axis), *_replicated_starts(starts, axis)]
    sliced = ops.create("dynamic_slice", result, arguments, slice_sizes=ops.numbers(dims))
    return [PerDeviceValue(move_axis(sliced, axis, 0), rows)]


def _replicated_starts(starts: Sequence[PerDeviceValue], axis: int) -> list[Value]:
    values = [start.at(0) for start in starts]
    zero = ops.zeros([], values[0].type.element_type) if values else ops.constant(0)
    return _inserted(values, axis, zero)


def _dynamic_update_slice(
    node: Node, operands: Sequence[PerDeviceValue], classes: ReplicaClasses
) -> list[PerDeviceValue]:
    array, update, *starts = operands
    stack, updates = array.store(classes), update.store(classes)
    if all(var.classes.count == 1 for var in node.operands[2:]):
        axis = _class_axis(node)
        arrays = [move_axis(each, 0, axis) for each in (stack, updates)]
        updated = ops.create(node.kind, arrays[0].type, arrays + _replicated_starts(starts, axis))
        return [PerDeviceValue(move_axis(updated, axis, 0), classes.class_of)]

    # dynamic_update_slice clamps an update that is out of bounds, but a scatter would drop it.
    vectors = _start_vectors(starts, np.arange(classes.count), classes)
    last = ops.constant([classes.count, *np.subtract(array.dims, update.dims)], np.int64)
    vectors = ops.elementwise("minimum", vectors, ops.broadcast(last, ops.dims_of(vectors), [1]))
    vectors = ops.elementwise("maximum", vectors, ops.zeros(ops.dims_of(vectors), ops.integer(64)))
    rank = len(array.dims)
    dimension_numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=list(range(1, rank + 1)),
        inserted_window_dims=[0],
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=list(range(rank + 1)),
        index_vector_dim=1,
    )
    (scattered,) = ops.with_regions(
        "scatter",
        [stack.type],
        [stack, vectors, updates],
        [ops.tensor([], node.results[0].element)] * 2,
        [lambda _, new: [new]],
        scatter_dimension_numbers=dimension_numbers,
        unique_indices=ir.BoolAttr.get(True),
    )
    return [PerDeviceValue(scattered, classes.class_of)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*_ELEMENTWISE.split(), *_DIMENSIONS), _default_rule),
    **dict.fromkeys(("clamp", "concatenate", "pad", "select", "slice", "sort"), _default_rule),
    **dict.fromkeys(dots.KINDS, dots.batched),
    convolutions.KIND: convolutions.batched,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "optimization_barrier": _barrier,
}
