"""Moves a psum into the loop that builds its operand.

The backward pass of a scan collects each device's own gradient, and often only a psum uses that.
If the loop has a collective in it, it would hold all those gradients at once.
"""

import collections
from collections.abc import Iterable

from jax.extend.mlir import ir

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import reductions
from pocketpod.executors.fold.exchanges import Split
from pocketpod.executors.fold.graph import Block, Node, Var


def move(block: Block, batch_limit: int) -> bool:
    """For a block whose slots are known. If it changes anything, they must be found again."""
    uses = _uses(block)
    moved = [_move_into_loop(node, block, uses, batch_limit) for node in list(block.nodes)]
    if not any(moved):
        moved = [move(inner, batch_limit) for node in block.nodes for inner in node.blocks]
    return any(moved)


def _uses(block: Block) -> collections.Counter[Var]:
    uses = collections.Counter(var for node in block.nodes for var in node.inputs)
    uses.update(block.results)
    return uses


def _move_into_loop(
    total: Node, block: Block, uses: collections.Counter[Var], batch_limit: int
) -> bool:
    exchange = total.exchange
    if not isinstance(exchange, reductions.Reduce):
        return False
    (whole,), loop = total.operands, total.operands[0].producer
    if not exchange.sums_numbers(whole.element) or whole.elements <= batch_limit:
        return False
    if not loop or loop.kind != "while" or not loop.needs_all or loop not in block.nodes:
        return False
    condition, body = loop.blocks
    if uses[whole] > 1 or condition.results[0].slots.count > 1:
        return False
    i = loop.results.index(whole)
    so_far, step = body.arguments[i], body.results[i].producer
    inner = _uses(body)
    is_only_collected = inner[so_far] == inner[body.results[i]] == 1
    if step is None or not is_only_collected or _uses(condition)[condition.arguments[i]]:
        return False
    term = _term(step, so_far)
    if term is None:
        return False

    def sum_first(node: Node, operand: int, within: Block) -> None:
        var = node.operands[operand]
        result = Var(var.type, var.slots)
        early = Node(total.op, "exchange", [var], [result], exchange=exchange, needs_all=True)
        within.nodes.insert(within.nodes.index(node), early)
        node.operands = [result if j == operand else old for j, old in enumerate(node.operands)]

    sum_first(loop, i, block)
    sum_first(step, term, body)
    total.exchange = Split(ReplicaClasses.one(len(whole.slots.of)).of, [1] * len(whole.dims))
    return True


def _term(step: Node, so_far: Var) -> int | None:
    """Which operand `step` adds to `so_far`, or writes into it at the same place on all devices."""
    # In a type with a small range, a sum of terms may overflow where each device's total does not.
    is_narrow = reductions.accumulator(so_far.element) != so_far.element
    may_overflow = is_narrow and not isinstance(so_far.element, ir.BF16Type)
    if step.kind == "add" and so_far in step.operands and not may_overflow:
        return 1 - step.operands.index(so_far)
    is_update = step.kind == "dynamic_update_slice" and step.operands[0] is so_far
    return 1 if is_update and _are_shared(step.operands[2:]) else None


def _are_shared(variables: Iterable[Var]) -> bool:
    return all(var.slots.count == 1 for var in variables)
