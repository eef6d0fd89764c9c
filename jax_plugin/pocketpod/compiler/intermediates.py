"""Builds the ops with which a pass computes one of the user's, at the current insertion point.

Their results are intermediates: arrays that the user's program does not have. They may be larger
than its own, so they are marked, and a dry run does not judge them by their size.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compat import marks

Value = Any
"""An ir.Value, whose type the bindings narrow only at run time."""

_MARK = "pocketpod_intermediate"


def is_intermediate(op: ir.Operation) -> bool:
    return marks.has(op, _MARK)


def marked(value: Value) -> Value:
    """Marks the new op that defines `value` as an intermediate, and returns `value`."""
    marks.put(value.owner, _MARK)
    return value


def tensor_like(
    value: Value, *, dims: Sequence[int] | None = None, element: ir.Type | None = None
) -> ir.Type:
    return ir.RankedTensorType.get(
        value.type.shape if dims is None else list(dims), element or value.type.element_type
    )


def convert(value: Value, element: ir.Type) -> Value:
    if value.type.element_type == element:
        return value
    return marked(stablehlo.convert(tensor_like(value, element=element), value))


def reshape(value: Value, dims: Sequence[int]) -> Value:
    return marked(stablehlo.reshape(tensor_like(value, dims=dims), value))


def broadcast(scalar: Value, dims: Sequence[int]) -> Value:
    return marked(stablehlo.broadcast_in_dim(tensor_like(scalar, dims=dims), scalar, []))


def scalar(number: float, element: ir.Type) -> Value:
    """Returns a constant of a real type."""
    kind: Any = ir.IntegerAttr if isinstance(element, ir.IntegerType) else ir.FloatAttr
    type_ = ir.RankedTensorType.get([], element)
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(type_, kind.get(element, number)))
