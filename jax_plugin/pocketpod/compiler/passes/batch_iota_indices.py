"""Turns the `arange` in `x[jnp.arange(n), i]` into a batch dimension of the gather or the scatter.

Each device then keeps to its own rows. XLA's partitioner finds that out from the iota once the
program is simplified, as it is on a TPU. XLA:CPU simplifies later, and would gather the indices.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as ops

from pocketpod.compiler import stablehlo
from pocketpod.compiler.intermediates import Value
from pocketpod.compiler.program import Program

_GATHER, _SCATTER = "stablehlo.gather", "stablehlo.scatter"
_CONCATENATE = "stablehlo.concatenate"
_KEEP_VALUES = ("sdy.sharding_constraint", "stablehlo.convert", "stablehlo.optimization_barrier")


def batch_iota_indices(program: Program) -> Program:
    names = program.op_names
    may_have_one = "stablehlo.iota" in names and not names.isdisjoint((_GATHER, _SCATTER))
    if program.options.partitions == 1 or not may_have_one or not _indexings(program.module):
        return program
    module = program.copy_module()
    for each in _indexings(module):
        with module.context, each.op.location, ir.InsertionPoint(each.op):
            each.rewrite()
    return program.with_module(module)


def _indexings(module: ir.Module) -> list["_Indexing"]:
    counters = _Counters(module)
    found = (
        _Indexing(op, counters) for op in stablehlo.find(module.operation, (_GATHER, _SCATTER))
    )
    return [each for each in found if each.batched]


class _Indexing:
    """A gather or a scatter, whose dimension numbers differ only in their names."""

    def __init__(self, op: Any, counters: "_Counters") -> None:
        dialect: Any = ops
        if op.name == _GATHER:
            self._key, self._type = "dimension_numbers", dialect.GatherDimensionNumbers
            n = self._type(op.attributes[self._key])
            lists = n.offset_dims, n.collapsed_slice_dims, n.operand_batching_dims
            others = n.start_indices_batching_dims, n.start_index_map
        else:
            self._key, self._type = "scatter_dimension_numbers", dialect.ScatterDimensionNumbers
            n = self._type(op.attributes[self._key])
            lists = n.update_window_dims, n.inserted_window_dims, n.input_batching_dims
            others = n.scatter_indices_batching_dims, n.scattered_dims_to_operand_dims
        self._window, self._collapsed, self._operand_batch = lists
        self._index_batch, self._indexed = others
        self.op, self._vector_dim = op, n.index_vector_dim
        self._position = 1 if op.name == _GATHER else len(op.results)
        counted = counters.in_columns(op.operands[self._position], self._vector_dim)
        self.batched = self._find_batched(counted) if len(counted) == len(self._indexed) else {}
        """Maps dimensions of the indices to the column that counts along each."""

    def _find_batched(self, counted: Sequence[int | None]) -> dict[int, int]:
        batched: dict[int, int] = {}
        lengths, shape = (self.op.operands[i].type.shape for i in (0, self._position))
        for i, (dim, indexed) in enumerate(zip(counted, self._indexed, strict=True)):
            if dim is None or dim in (self._vector_dim, *self._index_batch, *batched):
                continue
            is_whole = indexed in self._collapsed and shape[dim] == lengths[indexed]
            if is_whole and len(batched) + 1 < len(counted):
                batched[dim] = i
        return batched

    def _column(self, i: int) -> Any:
        indices = self.op.operands[self._position]
        if joined := _defined_by(indices, _CONCATENATE):
            return joined.operands[i]
        start, limit = [0] * indices.type.rank, [*indices.type.shape]
        start[self._vector_dim], limit[self._vector_dim] = i, i + 1
        return ops.slice(indices, start, limit, [1] * len(start))

    def rewrite(self) -> None:
        new = {self._indexed[i]: dim for dim, i in self.batched.items()}
        pairs = sorted([*zip(self._operand_batch, self._index_batch, strict=True), *new.items()])
        kept = [i for i in range(len(self._indexed)) if i not in self.batched.values()]
        columns = [*map(self._column, kept)]
        self.op.operands[self._position] = ops.concatenate(columns, self._vector_dim)
        self.op.attributes[self._key] = self._type.get(
            self._window,
            [dim for dim in self._collapsed if dim not in new],
            *map(list, zip(*pairs, strict=True)),
            [self._indexed[i] for i in kept],
            self._vector_dim,
        )


class _Counters:
    """Recognizes an `arange`, also where JAX has hoisted it out of a loop or a function."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._known: dict[Value, int | None] = {}
        self._columns: dict[tuple[Value, int], tuple[int | None, ...]] = {}

    def in_columns(self, indices: Value, vector_dim: int) -> tuple[int | None, ...]:
        """Returns `dim` of each of the parts that were joined to make the indices, if any were."""
        if joined := _defined_by(indices, _CONCATENATE):
            is_columns = joined.attributes["dimension"].value == vector_dim
            return tuple(map(self.dim, joined.operands)) if is_columns else ()
        if (key := (indices, vector_dim)) not in self._columns:
            self._columns[key] = ()  # A function that is called on its own result leads back here.
            found = {self.in_columns(each, vector_dim) for each in self._equal_to(indices)}
            self._columns[key] = found.pop() if len(found) == 1 else ()
        return self._columns[key]

    def dim(self, value: Value) -> int | None:
        """Returns the dimension along which the value is 0, 1, 2 and so on, if there is one."""
        if value not in self._known:
            self._known[value] = None
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Value) -> int | None:
        if op := _defined_by(value, "stablehlo.iota"):
            return int(op.attributes["iota_dimension"].value)
        if op := _defined_by(value, "stablehlo.broadcast_in_dim"):
            (source,) = op.operands
            if (dim := self.dim(source)) is None:
                return None
            target = int(op.attributes["broadcast_dimensions"][dim])
            return target if value.type.shape[target] == source.type.shape[dim] else None
        dims = {*map(self.dim, self._equal_to(value))}
        return dims.pop() if len(dims) == 1 else None

    def _equal_to(self, value: Value) -> list[Value]:
        """Returns the values that this one hands on. A parameter has one for each call."""
        if isinstance(block := value.owner, ir.Block):
            owner, position = block.owner.operation, ir.BlockArgument(value).arg_number
            if owner.name == "stablehlo.while":
                body = owner.regions[1].blocks[0]
                returned = stablehlo.terminator_of(body).operands
                is_invariant = returned[position] == body.arguments[position]
                return [owner.operands[position]] if is_invariant else []
            return [call.operands[position] for call in self._callers[owner]]
        op, position = value.owner.operation, ir.OpResult(value).result_number
        if op.name in _KEEP_VALUES:
            return [op.operands[position]]
        if op.name == "stablehlo.select" and _is_test_for_negative(*op.operands[::2]):
            return [op.operands[2]]
        if op.name == "func.call" and (callee := stablehlo.callee_of(op, self._symbols)):
            return [stablehlo.terminator_of(callee.regions[0].blocks[0]).operands[position]]
        return []

    @functools.cached_property
    def _callers(self) -> dict[ir.Operation | None, list[ir.Operation]]:
        return stablehlo.callers(self._module)

    @functools.cached_property
    def _symbols(self) -> ir.SymbolTable:
        return ir.SymbolTable(self._module.operation)


def _is_test_for_negative(predicate: Value, value: Value) -> bool:
    """Returns whether the predicate is `value < 0`, with which JAX wraps an index around."""
    compare = _defined_by(predicate, "stablehlo.compare")
    if not compare or compare.operands[0] != value:
        return False
    bound = compare.operands[1]
    while broadcast := _defined_by(bound, "stablehlo.broadcast_in_dim"):
        bound = broadcast.operands[0]
    constant = _defined_by(bound, "stablehlo.constant")
    direction = ops.ComparisonDirectionAttr(compare.attributes["comparison_direction"]).value
    return (
        direction == "LT"
        and bool(constant)
        and str(constant.attributes["value"]).startswith("dense<0>")
    )


def _defined_by(value: Value, *names: str) -> Any:
    """Returns the op that defines the value, if it has one of these names."""
    op = None if isinstance(value.owner, ir.Block) else value.owner.operation
    return op if op is not None and op.name in names else None
