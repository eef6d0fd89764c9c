"""Orders in which a block's steps could run. Like the compiler, we keep the best of several."""

import dataclasses
from collections.abc import Iterable

from pocketpod.analysis.fusion import Step
from pocketpod.analysis.graph import Value


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    step: Step
    needs: list["_Node"]
    """The deepest comes first, so that the others' results do not lie around meanwhile."""
    depth: int
    is_preparation: bool
    """Whether it only makes something of the block's parameters, as a cast of a weight does."""


def orders(steps: list[Step]) -> list[list[Step]]:
    """Each step as soon as it can run, and one result of the block after another."""
    nodes = _link(steps)
    needed = {need for node in nodes for need in node.needs}
    by_depth = sorted(nodes, key=lambda node: node.depth)
    return [
        _run_through(node for node in by_depth if not (node.is_preparation and node in needed)),
        _run_through(node for node in by_depth if node not in needed),
    ]


def _link(steps: list[Step]) -> list[_Node]:
    nodes: list[_Node] = []
    makers: dict[Value, _Node] = {}
    for step in steps:
        needs = [*{makers[value]: None for value in step.inputs if value in makers}]
        needs.sort(key=lambda node: (node.is_preparation, -node.depth))
        is_work = step.has_product or bool(step.op.blocks)
        node = _Node(
            step,
            needs,
            depth=1 + max((need.depth for need in needs), default=0),
            is_preparation=not is_work and all(need.is_preparation for need in needs),
        )
        nodes.append(node)
        makers.update(dict.fromkeys(step.op.results, node))
    return nodes


def _run_through(goals: Iterable[_Node]) -> list[Step]:
    """Each goal in turn, right after all that it still needs.

    A weight is gathered anew for each use. The partitioner's all-gather for the forward pass also
    serves the backward pass, but a TPU's compiler does not keep all of a model gathered.
    """
    order: list[Step] = []
    done: set[_Node] = set()
    for goal in goals:
        pending = [] if goal in done else [(goal, iter(goal.needs))]
        while pending:
            node, needs = pending[-1]
            need = next((need for need in needs if need not in done), None)
            if need is not None:
                pending.append((need, iter(need.needs)))
                continue
            pending.pop()
            done.add(node)
            order.append(node.step)
            done.difference_update(need for need in node.needs if _is_gathered_weight(need))
    return order


def _is_gathered_weight(node: _Node) -> bool:
    return node.is_preparation and node.step.op.kind == "all-gather"
