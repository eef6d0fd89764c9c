"""Reads per-device StableHLO into a graph, inlining calls and shard_maps and flattening tuples."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from pocketpod.compiler import ops
from pocketpod.compiler.locations import source_of
from pocketpod.compiler.meshes import Axis, Mesh, Meshes, dense
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import ReplicaClasses, indices
from pocketpod.compiler.stablehlo import callee_of, find, name_of, shardings_of
from pocketpod.executors.fold import foldability, tables
from pocketpod.executors.fold.errors import NeedsPartitioning, Unfoldable
from pocketpod.executors.fold.exchanges import (
    AllGather,
    AllSlice,
    AllToAll,
    CollectivePermute,
    Exchange,
    along,
)
from pocketpod.executors.fold.graph import Block, Node, Var
from pocketpod.executors.fold.reductions import REDUCERS, AllReduce
from pocketpod.tpu.kernels import machine

_COLLECTIVES = frozenset(
    ("all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter")
)
_SHORT_FUNCTION_OPS = 8

_Manual = Sequence[Axis] | None
"""The axes that are manual so far, or None outside all shard_maps of a program of global arrays."""


@dataclasses.dataclass
class _Scope:
    """Maps each value that a block can see to Vars, one for each leaf of the value's type."""

    outer: "_Scope | None"
    values: dict[Value, Sequence[Var]] = dataclasses.field(default_factory=dict)
    captured: dict[Value, Sequence[Var]] = dataclasses.field(default_factory=dict)

    def __getitem__(self, value: Value) -> Sequence[Var]:
        if self.outer is None or value in self.values:
            return self.values[value]
        return self.captured.setdefault(value, self.outer[value])

    def __contains__(self, value: Value) -> bool:
        return value in self.values or (self.outer is not None and value in self.outer)

    def leaves(self, values: Iterable[Value]) -> list[Var]:
        return [var for value in values for var in self[value]]

    def bind(self, values: Iterable[Value], leaves: Iterable[Var]) -> None:
        rest = iter(leaves)
        for value in values:
            self.values[value] = list(itertools.islice(rest, len(ops.leaf_types(value.type))))


class Reader:
    """Reads the functions of one module."""

    def __init__(self, module: ir.Module, devices: int) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._meshes = Meshes(module, devices)
        self._devices = devices
        self._replicated = ReplicaClasses.replicated(devices)
        self._shard_maps = 0
        self._reaches: dict[ir.Operation, bool] = {}
        self.declared_classes: list[tuple[Var, ReplicaClasses]] = []
        """Each shard_map result, with the replica classes that its `out_specs` declare."""

    def variables(self, values: Iterable[Value]) -> list[Var]:
        types = (leaf for value in values for leaf in ops.leaf_types(value.type))
        return [Var(type_, self._replicated) for type_ in types]

    def read_function(self, function: ir.Operation) -> Block:
        """Reads a function of a partitioned program, which every device runs."""
        return self._block(function.regions[0].blocks[0], _Scope(None), [Axis(self._devices, 1)])

    def read_global_function(self, function: ir.Operation) -> Block:
        """Reads a function of global arrays, as one in which all devices hold all of each array."""
        return self._block(function.regions[0].blocks[0], _Scope(None), None)

    def _block(self, block: ir.Block, scope: _Scope, manual: _Manual) -> Block:
        read = Block(self.variables(block.arguments), [], [])
        read.results = self._inline(block, read.arguments, scope, read.nodes, manual)
        return read

    def _inline(
        self,
        block: ir.Block,
        arguments: Sequence[Var],
        scope: _Scope,
        nodes: list[Node],
        manual: _Manual,
    ) -> list[Var]:
        """Appends the block's ops to `nodes`, and returns the block's results."""
        scope.bind(block.arguments, arguments)
        *body, terminator = (view.operation for view in block.operations)
        for op in body:
            scope.bind(op.results, self._op(op, scope, nodes, manual))
        return scope.leaves(terminator.operands)

    def _op(
        self, op: ir.Operation, scope: _Scope, nodes: list[Node], manual: _Manual
    ) -> Sequence[Var]:
        kind, operands = op.name.removeprefix("stablehlo."), scope.leaves(op.operands)
        if kind == "tuple":
            return operands
        if kind == "get_tuple_element":
            tuple_type: Any = op.operands[0].type
            before = map(tuple_type.get_type, range(ir.IntegerAttr(op.attributes["index"]).value))
            return operands[sum(len(ops.leaf_types(type_)) for type_ in before) :]
        if kind == foldability.SHARD_MAP:
            return self._shard_map(op, operands, nodes, manual or [])
        if manual is None and not self._may_hold_shards(op):
            nodes.append(self._global(op, kind, operands, scope))
            return nodes[-1].results
        if kind in _COLLECTIVES:
            pairs = zip(operands, op.results, strict=True)
            return [self._collective(op, kind, var, result.type, nodes) for var, result in pairs]
        if callee := callee_of(op, self._symbols):
            inlined: list[Node] = []
            shard_maps = self._shard_maps
            body = callee.regions[0].blocks[0]
            results = self._inline(body, operands, _Scope(None), inlined, manual)
            # A composite is kept if possible, since XLA has better code for it than its
            # decomposition.
            is_local = shard_maps == self._shard_maps and not any(
                n.needs_all_devices for n in inlined
            )
            if kind != "composite" or not is_local or any(n.has_effects for n in inlined):
                nodes += inlined
                return results
        nodes.append(self._plain(op, kind, operands, scope, manual))
        return nodes[-1].results

    def _may_hold_shards(self, op: ir.Operation) -> bool:
        """Returns whether an op on global arrays must be read whole, to follow shards through it.

        A scan keeps the results of a shard_map through short functions, and a reduce may sum them.
        """
        callee = callee_of(op, self._symbols)
        if callee is None:
            is_reduce = op.name == "stablehlo.reduce"
            return is_reduce or (len(op.regions) > 0 and self._reaches_shard_map(op))
        body = callee.regions[0].blocks[0].operations
        is_short = len(body) <= _SHORT_FUNCTION_OPS and len(op.attributes) == 1
        return is_short or self._reaches_shard_map(callee)

    def _reaches_shard_map(self, op: ir.Operation) -> bool:
        if op not in self._reaches:
            found = find(op, (foldability.SHARD_MAP, "func.call", "stablehlo.composite"))
            callees = (callee_of(each, self._symbols) for each in found)
            self._reaches[op] = any(c is None or self._reaches_shard_map(c) for c in callees)
        return self._reaches[op]

    def _global(self, op: ir.Operation, kind: str, operands: list[Var], scope: _Scope) -> Node:
        """Reads an op outside all shard_maps, which runs once and as it is."""
        inner = _Scope(scope)

        def capture(nested: ir.Operation) -> ir.WalkResult:
            if nested != op:
                inner.leaves(value for value in nested.operands if value in scope)
            return ir.WalkResult.ADVANCE

        if len(op.regions):
            op.walk(capture)
            kind = "opaque"
        return Node(op, kind, operands, self.variables(op.results), inner.captured)

    def _plain(
        self,
        op: ir.Operation,
        kind: str,
        operands: list[Var],
        scope: _Scope,
        manual: _Manual,
    ) -> Node:
        results = self.variables(op.results)
        if kind in ("partition_id", "replica_id"):
            ids = np.arange(self._devices) * (kind == "partition_id")
            return Node(op, "table", (), results, table=indices(ids), needs_all_devices=True)
        if (table := tables.evaluate(kind, operands, results)) is not None:
            return Node(op, "table", (), results, table=table)
        if foldability.is_unsupported_collective(op) or not all(map(_is_array_or_token, results)):
            raise Unfoldable(name_of(op) + source_of([op]))

        has_effects = foldability.has_effects(op)
        if has_effects and math.prod(axis.size for axis in manual or ()) < self._devices:
            raise NeedsPartitioning
        # Without this flag, XLA would merge the calls of devices that pass equal values.
        if has_effects and kind == "custom_call":
            op.attributes["has_side_effect"] = ir.BoolAttr.get(True)
        inner, shard_maps = _Scope(scope), self._shard_maps
        blocks = [self._block(region.blocks[0], inner, manual) for region in op.regions]
        nested = [node for block in blocks for node in block.nodes]
        # The steps of a kernel share its machine, so they must run together for each device.
        is_kernel = any(name_of(node.op) == machine.BEGIN_TARGET for node in nested)
        return Node(
            op,
            "kernel" if is_kernel else kind,
            operands,
            results,
            inner.captured,
            blocks,
            needs_all_devices=shard_maps != self._shard_maps
            or any(node.needs_all_devices for node in nested),
            has_effects=has_effects or any(node.has_effects for node in nested),
        )

    def _exchange(
        self, op: ir.Operation, exchange: Exchange, operand: Var, type_: ir.Type, nodes: list[Node]
    ) -> Var:
        nodes.append(Node.of_exchange(op, exchange, operand, Var(type_, self._replicated)))
        return nodes[-1].results[0]

    def _collective(
        self, op: ir.Operation, kind: str, operand: Var, type_: ir.Type, nodes: list[Node]
    ) -> Var:
        def axis(name: str) -> int:
            return int(ir.IntegerAttr(op.attributes[name]).value)

        if kind == "collective_permute":
            pairs = dense(op.attributes["source_target_pairs"]).reshape(-1, 2)
            sources = np.full(self._devices, -1, np.int32)
            sources[pairs[:, 1]] = pairs[:, 0]
            return self._exchange(op, CollectivePermute(sources), operand, type_, nodes)

        groups, rank = self._meshes.replica_groups(op), len(operand.dims)
        if groups.size == 1:
            return operand
        exchange: Exchange
        if kind == "all_gather":
            exchange = AllGather(groups, along(axis("all_gather_dim"), groups.size, rank))
        elif kind == "all_to_all":
            exchange = AllToAll(groups, axis("split_dimension"), axis("concat_dimension"))
        else:
            exchange = AllReduce(groups, self._reducer(op, operand))
        if kind == "reduce_scatter":
            operand = self._exchange(op, exchange, operand, operand.type, nodes)
            exchange = AllSlice(
                groups.position, along(axis("scatter_dimension"), groups.size, rank)
            )
        return self._exchange(op, exchange, operand, type_, nodes)

    def _reducer(self, op: ir.Operation, operand: Var) -> str:
        body = self._block(op.regions[0].blocks[0], _Scope(None), [])
        kind = body.nodes[0].kind if len(body.nodes) == 1 else ""
        is_complex = isinstance(operand.element, ir.ComplexType)
        is_known = kind in (("add", "multiply") if is_complex else REDUCERS)
        if not is_known or body.arguments[0].element != operand.element:
            raise Unfoldable(f"the reducer of {op.name}{source_of([op])}")
        return kind

    def _shard_map(
        self, op: ir.Operation, operands: Sequence[Var], nodes: list[Node], outer: Sequence[Axis]
    ) -> list[Var]:
        self._shard_maps += 1
        ins, outs = (shardings_of(op, name) for name in ("in_shardings", "out_shardings"))
        mesh = self._mesh_of(op, [*ins, *outs])
        names = sdy.ManualAxesAttr(op.attributes["manual_axes"])
        manual = [mesh.axes[names[i]] for i in range(len(names))]
        body = op.regions[0].blocks[0]

        def among_manual(references: Iterable[Any]) -> list[Axis]:
            return [axis for axis in map(mesh.axis, references) if axis in manual]

        def tile_grid(sharding: Any) -> tuple[list[Axis], list[int]]:
            dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
            by_dimension = [among_manual(dimension.axes) for dimension in dimensions]
            grid = [math.prod(axis.size for axis in axes) for axes in by_dimension]
            return list(itertools.chain(*by_dimension)), grid

        shards = []
        for var, sharding, argument in zip(operands, ins, body.arguments, strict=True):
            if among_manual(sharding.unreduced_axes):
                raise NeedsPartitioning
            axes, grid = tile_grid(sharding)
            split = AllSlice(self._meshes.along(mesh, axes).position, grid)
            shards.append(self._exchange(op, split, var, argument.type, nodes) if axes else var)

        returned = self._inline(body, shards, _Scope(None), nodes, [*outer, *manual])
        declared = ReplicaClasses.from_labels(self._meshes.along(mesh, outer).position)
        results = []
        for var, sharding, result in zip(returned, outs, op.results, strict=True):
            if partial := among_manual(sharding.unreduced_axes):
                if "unreduced={" not in str(sharding):  # The pending reduction is not a sum.
                    raise NeedsPartitioning
                psum = AllReduce(self._meshes.along(mesh, partial), "add")
                var = self._exchange(op, psum, var, var.type, nodes)
            axes, grid = tile_grid(sharding)
            gather = AllGather(self._meshes.along(mesh, axes), grid)
            results.append(self._exchange(op, gather, var, result.type, nodes) if axes else var)
            self.declared_classes.append((results[-1], declared))
        return results

    def _mesh_of(self, op: ir.Operation, shardings: Sequence[Any]) -> Mesh:
        for sharding in shardings:
            if (mesh := self._meshes.mesh(sharding.mesh_or_ref)).axes:
                return mesh
        raise NeedsPartitioning  # Without operands or results, only the partitioner knows the mesh.


def _is_array_or_token(var: Var) -> bool:
    return stablehlo.TokenType.isinstance(var.type) if var.is_token else var.type.has_static_shape
