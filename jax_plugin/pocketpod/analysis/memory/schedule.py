"""Proposes schedules for a block's steps. Like the compiler, the caller keeps the best one."""

import collections
import dataclasses
from collections.abc import Mapping
from itertools import chain

from pocketpod.analysis.fusion import DOTS, Step
from pocketpod.analysis.graph import Value

# The greedy schedule ignores a step that lacks more inputs, which keeps the work linear.
_MAX_MISSING_INPUTS = 4


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    step: Step
    needs: list["_Node"]
    """The producers of the inputs, deepest first, so that the others' results live briefly."""
    depth: int
    is_parameter_derived: bool
    """Whether the step only transforms the block's parameters, as a cast of a weight does."""
    bytes: int
    """The bytes that the step adds to the temporaries."""
    users: list["_Node"] = dataclasses.field(default_factory=list)
    alias_readers: list[list["_Node"]] = dataclasses.field(default_factory=list)
    """For each result, the steps that read the parameter that it aliases, and so must run first."""


def orders(steps: list[Step], results: Mapping[Value, Value | None]) -> list[list[Step]]:
    """Returns three schedules: breadth first, depth first, and depth first with greedy steps.

    `results` maps each of the block's results to the parameter that it aliases, or to None.
    """
    nodes = _link(steps, results)
    by_depth = sorted(nodes, key=lambda node: node.depth)
    ends = [node for node in by_depth if not node.users]
    return [
        _Order([node for node in by_depth if not (node.is_parameter_derived and node.users)]).steps,
        _Order(ends).steps,
        _Order(_grouped_by_origin(ends, nodes), is_greedy=True).steps,
    ]


def _link(steps: list[Step], results: Mapping[Value, Value | None]) -> list[_Node]:
    nodes: list[_Node] = []
    producers: dict[Value, _Node] = {}
    readers: dict[Value | None, list[_Node]] = {place: [] for place in results.values() if place}
    for step in steps:
        needs = [*{producers[value]: None for value in step.inputs if value in producers}]
        needs.sort(key=lambda node: (node.is_parameter_derived, -node.depth))
        is_work = bool(step.op.blocks) or any(op.kind in DOTS for op in step.fused)
        node = _Node(
            step,
            needs,
            depth=1 + max((need.depth for need in needs), default=0),
            is_parameter_derived=not is_work and all(need.is_parameter_derived for need in needs),
            bytes=sum(v.shape.bytes_on_chip for v in step.op.results if v not in results),
        )
        for need in needs:
            need.users.append(node)
        for value in step.inputs:
            readers.get(value, []).append(node)
        node.alias_readers = [readers.get(results.get(value), []) for value in step.op.results]
        nodes.append(node)
        producers.update(dict.fromkeys(step.op.results, node))
    return nodes


def _grouped_by_origin(ends: list[_Node], nodes: list[_Node]) -> list[_Node]:
    """Groups the `ends` that are elementwise functions of one array, as a weight's updates are."""
    origins: dict[_Node, _Node] = {}
    for node in nodes:
        shared = (need for need in node.needs if need.step.op.results[0] in node.step.overwritable)
        dims = [value.shape.dims for value in node.step.op.results]
        alike = (need for need in shared if [need.step.op.results[0].shape.dims] == dims)
        origins[node] = next((origins[need] for need in alike), node)
    by_origin = collections.defaultdict(list)
    for end in ends:
        by_origin[origins[end]].append(end)
    return [*chain.from_iterable(by_origin.values())]


class _Order:
    """A depth-first schedule, which runs each goal right after the steps that it still needs.

    If greedy, a step also runs as soon as it can if its share of its inputs is as large as its
    results. That frees memory, at the latest once the inputs' other users have done the same.

    A weight is gathered anew for each use. The partitioner's all-gather for the forward pass also
    serves the backward pass, but a TPU's compiler does not keep all of a model gathered.
    """

    def __init__(self, goals: list[_Node], *, is_greedy: bool = False) -> None:
        self.steps: list[Step] = []
        self._done: set[_Node] = set()
        self._users_done: collections.Counter[_Node] = collections.Counter()
        self._needs_done: collections.Counter[_Node] = collections.Counter()
        pending = [(goal, iter(goal.needs)) for goal in reversed(goals)]
        while pending:
            node, needs = pending[-1]
            need = next((need for need in needs if need not in self._done), None)
            if node in self._done:
                pending.pop()
            elif need is not None:
                pending.append((need, iter(need.needs)))
            else:
                self._done.add(node)
                self.steps.append(node.step)
                self._done.difference_update(n for n in node.needs if _is_gathered_weight(n))
                if is_greedy and not _is_gathered_weight(node):
                    pending += ((each, iter(each.needs)) for each in self._urgent_after(node))

    def _urgent_after(self, node: _Node) -> list[_Node]:
        self._users_done.update(node.needs)
        self._needs_done.update(node.users)
        with_one_user = (need for need in node.needs if self._users_left(need) == 1)
        candidates = chain(node.users, *node.alias_readers, *(need.users for need in with_one_user))
        return [each for each in candidates if each not in self._done and self._is_urgent(each)]

    def _is_urgent(self, node: _Node) -> bool:
        if len(node.needs) - self._needs_done[node] > _MAX_MISSING_INPUTS:
            return False
        missing = [need for need in node.needs if need not in self._done]
        freed = sum(n.bytes / max(self._users_left(n), 1) for n in node.needs if n in self._done)
        kept = sum(n.bytes for n in missing if len(n.users) > 1 and not _is_gathered_weight(n))
        return all(need.is_parameter_derived for need in missing) and freed >= node.bytes + kept

    def _users_left(self, node: _Node) -> int:
        return len(node.users) - self._users_done[node]


def _is_gathered_weight(node: _Node) -> bool:
    return node.is_parameter_derived and node.step.op.kind == "all-gather"
