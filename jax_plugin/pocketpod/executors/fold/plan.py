"""Decides how each op of a block runs for all devices, and in which order.

Batching an op is fastest, but holds its result for all slots at once. A loop over the slots can
run any op, and holds only what is needed after it. So an op is looped if it has no batching rule or
its result would be wide, as a gradient of shared weights is until it has been summed.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import batching, convolutions, dots, reductions
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var, joint_slots


class Strategy(enum.Enum):
    ONCE = enum.auto()
    """All devices would compute the same."""
    BATCHED = enum.auto()
    TOGETHER = enum.auto()
    """An exchange or a table, or control flow whose blocks get plans of their own."""
    LOOPED = enum.auto()
    ABSORBED = enum.auto()
    """Part of a product that its psum computes."""


@dataclasses.dataclass(frozen=True)
class Single:
    node: Node
    way: Strategy
    slots: ReplicaClasses
    absorbed: Sequence[Node] = ()
    """For a psum, the product that it sums and the ops in between."""


@dataclasses.dataclass(frozen=True)
class Loop:
    """Ops that run for one slot after another."""

    slots: ReplicaClasses
    nodes: list[Node] = dataclasses.field(default_factory=list)
    exports: list[Var] = dataclasses.field(default_factory=list)
    """The results that are needed afterwards."""
    sums: list[Node] = dataclasses.field(default_factory=list)
    """The psums of its results, which it adds up as it goes."""


def plan(block: Block, active: ReplicaClasses, batch_limit: int) -> Iterator[Single | Loop]:
    """`active` has the slots of the flag that says which devices run the block."""
    return _Planner(block, active, batch_limit).steps()


class _Planner:
    def __init__(self, block: Block, active: ReplicaClasses, batch_limit: int) -> None:
        self._block = block
        self._active = active
        self._batch_limit = batch_limit
        self._one, self._each = (
            ReplicaClasses.one(len(active.of)),
            ReplicaClasses.each(len(active.of)),
        )
        self._users: dict[Var, list[Node | None]] = collections.defaultdict(list)
        for node in block.nodes:
            for var in node.inputs:
                self._users[var].append(node)
        for var in block.results:
            self._users[var].append(None)

        self._ways: dict[Node, Strategy] = {}
        self._slots: dict[Node, ReplicaClasses] = {}
        self._absorbed: dict[Node, list[Node]] = {}
        self._from_wide: set[Var] = set()
        # Each stage runs its loops, and then its other ops in the program's order.
        self._stages: dict[Node, int] = {}
        for node in block.nodes:
            self._choose(node)
        self._schedule()

    def steps(self) -> Iterator[Single | Loop]:
        loops: dict[int, dict[ReplicaClasses, Loop]] = collections.defaultdict(dict)
        singles: dict[int, list[Single]] = collections.defaultdict(list)
        summed: set[Node] = set()
        for node in self._block.nodes:
            stage, way, slots = self._stages[node], self._ways[node], self._slots[node]
            if way is Strategy.LOOPED:
                loop = loops[stage].setdefault(slots, Loop(slots))
                summed.update(self._add_to(loop, node))
            elif way is not Strategy.ABSORBED and node not in summed:
                singles[stage].append(Single(node, way, slots, self._absorbed.get(node, ())))
        for stage in sorted({*loops, *singles}):
            yield from loops[stage].values()
            yield from singles[stage]

    def _choose(self, node: Node) -> None:
        start = self._each if node.has_effects else self._one
        slots = joint_slots([*node.inputs, *node.results], start)
        way = self._ways.get(node) or self._way(node, slots)
        self._ways[node] = way
        self._slots[node] = slots | self._active if way is Strategy.LOOPED else slots

    def _way(self, node: Node, slots: ReplicaClasses) -> Strategy:
        if node.needs_all or node.table is not None:
            return Strategy.TOGETHER
        if slots.count == 1:
            return Strategy.ONCE
        # In a loop, an update would copy the whole of the array that it goes into.
        inputs = node.inputs[:1] if node.kind == "dynamic_update_slice" else node.inputs
        if self._from_wide.isdisjoint(inputs):
            if node.kind in (*dots.KINDS, convolutions.KIND) and self._absorb(node, slots):
                return Strategy.ABSORBED
            limit = max([self._batch_limit, *(var.elements for var in node.inputs)])
            if all(var.elements <= limit for var in node.results):
                if batching.applies_to(node):
                    return Strategy.BATCHED
                return Strategy.TOGETHER if _goes_in_step(node) else Strategy.LOOPED
        self._from_wide.update(node.results)
        return Strategy.LOOPED

    def _absorb(self, dot: Node, slots: ReplicaClasses) -> bool:
        limit = max(
            [self._batch_limit, dot.results[0].elements, *(v.elements for v in dot.operands)]
        )
        repeated = (var.elements // var.slots.count * slots.count for var in dot.operands)
        if "algorithm" in dot.op.attributes or max(repeated) > limit:
            return False
        chain = [dot]
        while len(users := self._users[chain[-1].results[0]]) == 1 and (user := users[0]):
            if (terms := _terms(user, slots)) and terms.devices.size == slots.count:
                if dot.kind == convolutions.KIND and not convolutions.can_sum(dot, terms.devices):
                    break
                self._ways.update(dict.fromkeys(chain, Strategy.ABSORBED))
                self._absorbed[user] = chain
                return True
            if not (user.kind == "transpose" or _reshapes(user) or _converts_floats(user)):
                break
            chain.append(user)
        return False

    def _schedule(self) -> None:
        last_effect: Node | None = None
        for node in self._block.nodes:
            earlier = [var.producer for var in node.inputs]
            if node.has_effects:
                earlier.append(last_effect)
                last_effect = node
            self._stages[node] = max(
                (self._stages[e] + self._gap(e, node) for e in earlier if e in self._stages),
                default=0,
            )
        # A wide value waits for the loop that uses it, so that it need not be kept in between.
        for node in reversed(self._block.nodes):
            users = [user for var in node.results for user in self._users[var]]
            if users and self._from_wide.issuperset(node.results) and not node.has_effects:
                self._stages[node] = min(
                    self._stages[user] - self._gap(node, user) if user else self._stages[node]
                    for user in users
                )

    def _gap(self, earlier: Node, later: Node) -> int:
        """How many stages must lie between the two."""
        is_same_loop = (
            self._ways[earlier] is Strategy.LOOPED and self._slots[earlier] == self._slots[later]
        )
        return int(self._ways[later] is Strategy.LOOPED and not is_same_loop)

    def _add_to(self, loop: Loop, node: Node) -> list[Node]:
        """Gives the psums that the loop takes over."""
        loop.nodes.append(node)
        place = (Strategy.LOOPED, self._stages[node], loop.slots)
        sums = []
        for var in node.results:
            outside = []
            for user in self._users[var]:
                if user and self._can_accumulate(user, loop.slots):
                    sums.append(user)
                elif not user or (self._ways[user], self._stages[user], self._slots[user]) != place:
                    outside.append(user)
            if outside:
                loop.exports.append(var)
        loop.sums.extend(sums)
        return sums

    def _can_accumulate(self, node: Node, slots: ReplicaClasses) -> bool:
        """Whether `node` is a psum in which each of the slots counts towards one result."""
        terms = _terms(node, slots)
        # Where only some groups are active, the others' sums would stay zero and stand for theirs.
        if terms is None or terms.results != node.results[0].slots:
            return False
        return sorted(slots.of[terms.devices].flat) == [*range(slots.count)]


def _terms(node: Node, slots: ReplicaClasses) -> reductions.Terms | None:
    """Those of a psum over groups of one size."""
    total = node.exchange
    if isinstance(total, reductions.Reduce) and total.sums_numbers(node.results[0].element):
        terms = reductions.terms(total.groups, slots)
        return terms if terms.is_full else None
    return None


def _reshapes(node: Node) -> bool:
    if node.kind != "broadcast_in_dim":
        return node.kind == "reshape"
    order = list(ir.DenseI64ArrayAttr(node.op.attributes["broadcast_dimensions"]))
    sizes = (math.prod(var.dims) for var in (*node.operands, *node.results))
    return order == sorted(order) and len(set(sizes)) == 1


def _converts_floats(node: Node) -> bool:
    ends = (*node.operands, *node.results)
    return node.kind == "convert" and all(isinstance(var.element, ir.FloatType) for var in ends)


def _goes_in_step(node: Node) -> bool:
    """Whether it is control flow that all devices take the same way."""
    if node.kind not in CONTROL_FLOW:
        return False
    choice = node.blocks[0].results[0] if node.kind == "while" else node.operands[0]
    return choice.slots.count == 1
