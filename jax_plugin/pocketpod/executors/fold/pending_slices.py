"""Moves the slicing of a shard_map's operands up, to cancel the gathering of another's results.

JAX differentiates a shard_map into two, and passes the residuals between them as global arrays with
a tile for each device, even if all tiles are the same. Without those two edges, a residual keeps
its replica classes, also on its way through a scan, a branch or a checkpoint.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.executors.fold import foldability, hoisting, reductions
from pocketpod.executors.fold.exchanges import AllGather, AllSlice
from pocketpod.executors.fold.graph import Block, Node, Var
from pocketpod.executors.fold.tiling import Tiling

# These ops keep each dimension in its place. The slice says which of their operands are arrays.
_ARRAYS: dict[str, slice] = {
    **dict.fromkeys(("convert", "dynamic_slice", "reduce_precision", "slice"), slice(1)),
    "concatenate": slice(None),
    "dynamic_update_slice": slice(2),
}


class PendingSlices(hoisting.Rule[Tiling]):
    def pending(self, node: Node) -> Tiling | None:
        split = node.exchange
        if isinstance(split, AllSlice) and _is_edge(node):
            return Tiling(tuple(split.grid), split.tiles.tobytes())
        return None

    def commute(self, node: Node, pending: Tiling) -> Mapping[int, Tiling] | None:
        if isinstance(gather := node.exchange, AllGather) and _is_edge(node):
            is_inverse = Tiling(tuple(gather.grid), gather.groups.position.tobytes()) == pending
            return {} if is_inverse else None
        if (axes := _operand_axes(node)) is None:
            return None
        arrays = node.operands[_ARRAYS.get(node.kind, slice(1))]
        cut = [axis for axis, count in enumerate(pending.grid) if count > 1]
        # Each dimension that is cut must come whole from the operands, and in the same order.
        if not all(axis in axes for axis in cut) or sorted(cut, key=axes.__getitem__) != cut:
            return None
        if any(var.dims[axes[i]] != node.results[0].dims[i] for var in arrays for i in cut):
            return None
        counts = {axes[axis]: pending.grid[axis] for axis in cut}
        grid = tuple(counts.get(axis, 1) for axis in range(len(arrays[0].dims)))
        return dict.fromkeys(range(len(arrays)), dataclasses.replace(pending, grid=grid))

    def is_goal(self, var: Var) -> bool:
        return var.producer is not None and isinstance(var.producer.exchange, AllGather)

    def exchange(self, op: ir.Operation, var: Var, pending: Tiling) -> Sequence[Node]:
        # All tiles of a broadcast scalar are the same, so all devices can share the first.
        is_scalar = math.prod(var.origin.dims) == 1
        split = AllSlice(np.zeros_like(pending.tiles) if is_scalar else pending.tiles, pending.grid)
        tile = Var(ops.tensor(self.dims(var, pending), var.element), var.classes)
        return [Node.of_exchange(op, split, var, tile)]

    def dims(self, var: Var, pending: Tiling) -> list[int]:
        return [length // count for length, count in zip(var.dims, pending.grid, strict=True)]


def sum_tiles_with_psums(block: Block) -> None:
    """Turns each sum over all tiles of a shard_map's result into a psum of each tile's own sum.

    The new slice then cancels the gathering, and the psum can move into the shard_map.
    """
    edges = set(filter(_is_edge, block.nodes))
    block.nodes = [new for node in block.nodes for new in _as_psum(node, edges) or [node]]
    for inner in (each for node in block.nodes for each in node.blocks):
        sum_tiles_with_psums(inner)


def _as_psum(node: Node, edges: set[Node]) -> list[Node] | None:
    if node.kind != "reduce" or not node.adds or node.operands[1].constant != 0:
        return None
    (array, zero), (result,) = node.operands, node.results
    edge = array.producer
    if edge and edge.kind == "convert":
        edge = edge.operands[0].producer
    if edge not in edges or not isinstance(gather := edge.exchange, AllGather):
        return None
    kept = set(range(len(array.dims))) - set(_listed(node, "dimensions"))
    if any(gather.grid[axis] > 1 for axis in kept) or not reductions.can_regroup(array.element):
        return None
    tile = Var(ops.tensor(edge.operands[0].dims, array.element), array.classes)
    own = Var(result.type, result.classes)
    return [
        Node.of_exchange(edge.op, AllSlice(gather.groups.position, gather.grid), array, tile),
        dataclasses.replace(node, operands=[tile, zero], results=[own]),
        Node.of_exchange(edge.op, reductions.AllReduce(gather.groups, "add"), own, result),
    ]


def _listed(node: Node, name: str) -> Sequence[int]:
    return list(ir.DenseI64ArrayAttr(node.op.attributes[name]))


def _is_edge(node: Node) -> bool:
    return bool(node.op.name == foldability.SHARD_MAP)


def _operand_axes(node: Node) -> dict[int, int] | None:
    """Maps the result's dimensions to those of the operands, if the op only moves elements."""
    dims = node.results[0].dims
    if node.kind in _ARRAYS:
        return dict(enumerate(range(len(dims))))
    if node.kind == "transpose":
        return dict(enumerate(_listed(node, "permutation")))
    if node.kind == "broadcast_in_dim":
        return {axis: i for i, axis in enumerate(_listed(node, "broadcast_dimensions"))}
    if node.kind != "reshape":
        return None
    # Two dimensions correspond if as many elements lie before both.
    old = node.operands[0].dims
    starts = {math.prod(old[:i]): i for i in range(len(old)) if old[i] > 1}
    return {i: starts[n] for i in range(len(dims)) if (n := math.prod(dims[:i])) in starts}
