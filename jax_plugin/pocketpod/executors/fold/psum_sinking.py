"""Moves a psum into the loop that builds its operand.

The backward pass of a scan collects each device's own gradient, and often only a psum uses that.
If the loop has a collective in it, it would hold all those gradients at once.
"""

import collections
from collections.abc import Iterable

from jax.extend.mlir import ir

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import reductions
from pocketpod.executors.fold.exchanges import AllSlice
from pocketpod.executors.fold.graph import Block, Node, Var


def sink_into_loops(block: Block, batch_limit: int) -> bool:
    """Moves psums into the block's loops. Returns True if classes must then be inferred again."""
    uses = _uses(block)
    moved = [_sink_into_loop(node, block, uses, batch_limit) for node in list(block.nodes)]
    if not any(moved):
        moved = [
            sink_into_loops(inner, batch_limit) for node in block.nodes for inner in node.blocks
        ]
    return any(moved)


def _uses(block: Block) -> collections.Counter[Var]:
    uses = collections.Counter(var for node in block.nodes for var in node.inputs)
    uses.update(block.results)
    return uses


def _sink_into_loop(
    psum: Node, block: Block, uses: collections.Counter[Var], batch_limit: int
) -> bool:
    exchange = psum.exchange
    if not isinstance(exchange, reductions.AllReduce):
        return False
    (collected,), loop = psum.operands, psum.operands[0].producer
    if not exchange.sums_numbers(collected.element) or collected.elements <= batch_limit:
        return False
    if not loop or loop.kind != "while" or not loop.needs_all_devices or loop not in block.nodes:
        return False
    condition, body = loop.blocks
    if uses[collected] > 1 or condition.results[0].classes.count > 1:
        return False
    i = loop.results.index(collected)
    accumulator, step = body.arguments[i], body.results[i].producer
    inner = _uses(body)
    is_only_collected = inner[accumulator] == inner[body.results[i]] == 1
    if step is None or not is_only_collected or _uses(condition)[condition.arguments[i]]:
        return False
    term = _term_operand(step, accumulator)
    if term is None:
        return False

    def sum_first(node: Node, operand: int, within: Block) -> None:
        var = node.operands[operand]
        result = Var(var.type, var.classes)
        early = Node(
            psum.op, "exchange", [var], [result], exchange=exchange, needs_all_devices=True
        )
        within.nodes.insert(within.nodes.index(node), early)
        node.operands = [result if j == operand else old for j, old in enumerate(node.operands)]

    sum_first(loop, i, block)
    sum_first(step, term, body)
    psum.exchange = AllSlice(
        ReplicaClasses.replicated(len(collected.classes.class_of)).class_of,
        [1] * len(collected.dims),
    )
    return True


def _term_operand(step: Node, accumulator: Var) -> int | None:
    """Returns the index of the operand that `step` collects in `accumulator`, or None.

    The step must add that operand, or write it at the same offset on all devices.
    """
    # In a type with a small range, a sum of terms may overflow where each device's total does not.
    is_narrow = reductions.accumulator(accumulator.element) != accumulator.element
    may_overflow = is_narrow and not isinstance(accumulator.element, ir.BF16Type)
    if step.kind == "add" and accumulator in step.operands and not may_overflow:
        return 1 - step.operands.index(accumulator)
    is_update = step.kind == "dynamic_update_slice" and step.operands[0] is accumulator
    return 1 if is_update and _are_replicated(step.operands[2:]) else None


def _are_replicated(variables: Iterable[Var]) -> bool:
    return all(var.classes.count == 1 for var in variables)
