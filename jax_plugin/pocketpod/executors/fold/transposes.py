"""Emits transposes that merge with the ones before them, and so often cancel.

XLA does not merge two transposes if dimensions of length 1 are added or dropped in between.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value


def transpose(value: Value, order: Sequence[int]) -> Value:
    dims = [ops.dims_of(value)[i] for i in order]
    order = _squeezed_order(ops.dims_of(value), order)
    while not isinstance(op := value.owner, ir.Block):
        if op.name == "stablehlo.transpose":
            first = _squeezed_order(ops.dims_of(op.operands[0]), op.attributes["permutation"])
            order = [first[i] for i in order]
        elif not _only_squeezes(op):
            break
        value = op.operands[0]
    if order != sorted(order):
        value = ops.transpose(ops.reshape(value, _squeezed(ops.dims_of(value))), order)
    return ops.reshape(value, dims)


def _squeezed(dims: ops.Dims) -> list[int]:
    return [length for length in dims if length != 1]


def _squeezed_order(dims: ops.Dims, order: Iterable[int]) -> list[int]:
    kept = [axis for axis, length in enumerate(dims) if length != 1]
    return [kept.index(axis) for axis in order if dims[axis] != 1]


def _only_squeezes(op: Any) -> bool:
    """Returns whether the op does nothing but add or drop dimensions of length 1."""
    if op.name == "stablehlo.broadcast_in_dim":
        into = list(op.attributes["broadcast_dimensions"])
        if into != sorted(into):
            return False
    elif op.name != "stablehlo.reshape":
        return False
    return _squeezed(ops.dims_of(op.operands[0])) == _squeezed(ops.dims_of(op.results[0]))


def move_axis(value: Value, source: int, destination: int) -> Value:
    if source == destination:
        return value
    order = [axis for axis in range(len(ops.dims_of(value))) if axis != source]
    order.insert(destination, source)
    return transpose(value, order)
