"""Chooses the values whose shards are stored side by side in their last dimension.

A dot with weights that are split by columns gives its result in that order, and the next dot wants
it so. If each device has only a few columns, the transposes to a stack and back would take longer
than the dots. So the ops and the loops in between keep the order, and the transposes cancel.
"""

import collections
from collections.abc import Iterator, Sequence

from pocketpod.executors.fold import batching, dots
from pocketpod.executors.fold.graph import Block, Node, Var

_FEW_COLUMNS = 64
_KEEP_COLUMNS = batching.INTERLEAVED_KINDS | {"broadcast_in_dim", "reshape"}


def choose(block: Block) -> None:
    """Sets `is_interleaved` on the values of the block and of all blocks in it."""
    nodes = list(block.walk())
    queue = [var for node in nodes if node.kind in dots.KINDS for var in _split_by_columns(node)]
    if not queue:
        return
    neighbours: dict[Var, list[Var]] = collections.defaultdict(list)
    for linked in (each for node in nodes for each in _linked(node)):
        for var in linked:
            neighbours[var] += linked
    while queue:
        var = queue.pop()
        if not var.is_interleaved:
            var.is_interleaved = True
            queue += [other for other in neighbours[var] if _has_same_columns(var, other)]


def _split_by_columns(dot: Node) -> list[Var]:
    (lhs, rhs), (result,) = dot.operands, dot.results
    if lhs.classes.count > 1 or rhs.classes.count == 1 or len(result.dims) < 2:
        return []
    if result.dims[-1] > _FEW_COLUMNS:
        return []
    return [result, rhs] if _has_same_columns(result, rhs) else [result]


def _linked(node: Node) -> Iterator[Sequence[Var]]:
    """Yields the sets of values that the node would have to transpose if their orders differed."""
    if node.kind == "while":
        body = node.blocks[1]
        yield from zip(node.operands, node.results, body.arguments, body.results, strict=True)
    elif node.kind in _KEEP_COLUMNS:
        yield [*node.operands, *node.results]


def _has_same_columns(var: Var, other: Var) -> bool:
    return len(other.dims) > 1 and (other.dims[-1], other.classes) == (var.dims[-1], var.classes)
