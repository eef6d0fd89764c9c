"""Shorthands that add StableHLO ops at the current insertion point."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

Value = Any
"""An ir.Value, whose type the bindings narrow only at run time."""
Dims = Sequence[int]


def dims_of(value: Value) -> list[int]:
    return list(value.type.shape)


def tensor(dims: Dims, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get([int(length) for length in dims], element)


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def number(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(integer(64), value)


def numbers(values: Iterable[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([int(value) for value in values])


def create(
    name: str, result: ir.Type, operands: Sequence[Value], **attributes: ir.Attribute
) -> Value:
    return ir.Operation.create(f"stablehlo.{name}", [result], list(operands), attributes).result


def _resized(name: str, dims: Dims, *operands: Value, **attributes: ir.Attribute) -> Value:
    return create(name, tensor(dims, operands[0].type.element_type), operands, **attributes)


def clone(
    op: ir.Operation, operands: Sequence[Value], captured: Mapping[Value, Value] | None = None
) -> ir.Operation:
    """Copies `op` with new operands. `captured` replaces values that its regions capture."""
    copy = op.clone(ip=ir.InsertionPoint.current).operation

    def redirect(inner: ir.Operation) -> ir.WalkResult:
        for i, operand in enumerate(inner.operands):
            if captured and operand in captured:
                inner.operands[i] = captured[operand]
        return ir.WalkResult.ADVANCE

    if captured:
        copy.walk(redirect)
    for i, operand in enumerate(operands):
        copy.operands[i] = operand
    return copy


def constant(values: npt.ArrayLike, dtype: npt.DTypeLike = np.int32) -> Value:
    array: Any = np.asarray(values, dtype, order="C")
    return stablehlo.constant(ir.DenseElementsAttr.get(array))


def convert(value: Value, element: ir.Type) -> Value:
    if value.type.element_type == element:
        return value
    return create("convert", tensor(dims_of(value), element), [value])


def broadcast(value: Value, dims: Dims, into: Iterable[int] = ()) -> Value:
    return _resized("broadcast_in_dim", dims, value, broadcast_dimensions=numbers(into))


def zeros(dims: Dims, element: ir.Type) -> Value:
    return broadcast(convert(constant(0), element), dims)


def reshape(value: Value, dims: Dims) -> Value:
    return value if dims_of(value) == list(dims) else _resized("reshape", dims, value)


def transpose(value: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return value
    dims = dims_of(value)
    return _resized("transpose", [dims[i] for i in order], value, permutation=numbers(order))


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    dims = dims_of(values[0])
    dims[axis] = sum(dims_of(value)[axis] for value in values)
    return _resized("concatenate", dims, *values, dimension=number(axis))


def elementwise(name: str, *operands: Value) -> Value:
    return create(name, operands[0].type, operands)


def scale(value: Value, factor: int) -> Value:
    if factor == 1:
        return value
    scalar = convert(constant(factor), value.type.element_type)
    return elementwise("multiply", value, broadcast(scalar, dims_of(value)))


def compare(a: Value, direction: str, b: Value) -> Value:
    how = stablehlo.ComparisonDirectionAttr.get(direction)
    return create("compare", tensor(dims_of(a), integer(1)), [a, b], comparison_direction=how)


def broadcast_trailing(value: Value, dims: Dims) -> Value:
    """Broadcasts `value` to `dims`, whose leading dimensions are the value's own."""
    return broadcast(value, dims, range(len(dims_of(value))))


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Emits a select whose condition has only the leading dimensions of the other operands."""
    mask = broadcast_trailing(condition, dims_of(if_true))
    return create("select", if_true.type, [mask, if_true, if_false])


def gather(operand: Value, starts: Value, sizes: Dims) -> Value:
    """Gathers slices of single rows. Each index vector has a row, and optionally offsets in it."""
    *batch, start_count = dims_of(starts)
    dimension_numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(len(batch), len(batch) + len(sizes))),
        collapsed_slice_dims=[0],
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=list(range(start_count)),
        index_vector_dim=len(batch),
    )
    attributes = {"dimension_numbers": dimension_numbers, "slice_sizes": numbers([1, *sizes])}
    return _resized("gather", [*batch, *sizes], operand, starts, **attributes)


def take(stack: Value, rows: npt.NDArray[Any]) -> Value:
    """Returns `stack[rows]`, for rows that are known at compile time."""
    count, *rest = dims_of(stack)
    if math.prod(rest) == 0:
        return zeros([*rows.shape, *rest], stack.type.element_type)
    if np.array_equal(rows.ravel(), np.arange(count)):
        return reshape(stack, [*rows.shape, *rest])
    return gather(stack, constant(rows[..., None]), rest)


def row(stack: Value, index: Value) -> Value:
    """Returns `stack[index]`."""
    rest = dims_of(stack)[1:]
    starts = [index, *[constant(0)] * len(rest)]
    sliced = _resized("dynamic_slice", [1, *rest], stack, *starts, slice_sizes=numbers([1, *rest]))
    return reshape(sliced, rest)


def with_row(stack: Value, index: Value, value: Value) -> Value:
    """Returns `stack.at[index].set(value)`."""
    rest = dims_of(value)
    operands = [stack, reshape(value, [1, *rest]), index, *[constant(0)] * len(rest)]
    return create("dynamic_update_slice", stack.type, operands)


def with_regions(
    name: str,
    results: Sequence[ir.Type],
    operands: Sequence[Value],
    parameters: Sequence[ir.Type],
    bodies: Sequence[Callable[..., Sequence[Value]]],
    **attributes: ir.Attribute,
) -> list[Value]:
    """Emits an op with a region for each of `bodies`, which are called with its parameters."""
    op = ir.Operation.create(
        f"stablehlo.{name}", list(results), list(operands), attributes, regions=len(bodies)
    )
    for region, body in zip(op.regions, bodies, strict=True):
        block = region.blocks.append(*parameters)
        with ir.InsertionPoint(block):
            ir.Operation.create("stablehlo.return", [], list(body(*block.arguments)))
    return list(op.results)


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Value]], state: Sequence[Value]
) -> list[Value]:
    types = [value.type for value in state]
    return with_regions("while", types, state, types, [lambda *now: [condition(*now)], body])


def reduce(value: Value, axis: int, name: str, identity: Value) -> Value:
    dims = [length for i, length in enumerate(dims_of(value)) if i != axis]
    (result,) = with_regions(
        "reduce",
        [tensor(dims, value.type.element_type)],
        [value, identity],
        [identity.type] * 2,
        [lambda a, b: [elementwise(name, a, b)]],
        dimensions=numbers([axis]),
    )
    return result


def any_of(flags: Value) -> Value:
    """Returns whether any of `flags`, a vector or a scalar, is true."""
    return reduce(flags, 0, "or", zeros([], integer(1))) if dims_of(flags) else flags


def token(after: Sequence[Value] = ()) -> Value:
    return create("after_all", stablehlo.TokenType.get(), after)


def flatten(values: Iterable[Value]) -> Iterator[Value]:
    """Yields the values, with each tuple replaced by its leaves."""
    for value in values:
        if isinstance(value.type, ir.TupleType):
            yield from flatten(
                stablehlo.get_tuple_element(value, i) for i in range(value.type.num_types)
            )
        else:
            yield value


def unflatten(type_: ir.Type, leaves: Iterator[Value]) -> Value:
    """Builds one value of `type_` from the next `leaves`, which reverses `flatten`."""
    if not isinstance(type_, ir.TupleType):
        return next(leaves)
    parts = [unflatten(type_.get_type(i), leaves) for i in range(type_.num_types)]
    return create("tuple", type_, parts)


def leaf_types(type_: ir.Type) -> list[ir.Type]:
    if not isinstance(type_, ir.TupleType):
        return [type_]
    return [leaf for i in range(type_.num_types) for leaf in leaf_types(type_.get_type(i))]


@contextlib.contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint(op), op.location:
        yield
