"""Decides how each op of a block runs for all devices, and in which order.

Batching an op is fastest, but holds its result for all replica classes at once. A loop over the
classes can run any op, and holds only what is needed after it. So an op is looped if it has no
batching rule or if its result is oversized: larger than `batch_limit` elements and than each input.
A gradient of shared weights is oversized until it has been summed. Activations may be some times
larger than the limit, since a loop would read the weights again for each device.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import batching, contractions, convolutions, dots, reductions
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var, joint_classes

_ACTIVATION_FACTOR = 8


class Strategy(enum.Enum):
    ONCE = enum.auto()
    """The op runs once, since all devices would compute the same."""
    BATCHED = enum.auto()
    CROSS_DEVICE = enum.auto()
    """The op is an exchange, a table, or control flow whose blocks get plans of their own."""
    LOOPED = enum.auto()
    FUSED_INTO_PSUM = enum.auto()
    """The op is a contraction, and the psum of its result computes both in one."""


@dataclasses.dataclass(frozen=True)
class NodeStep:
    node: Node
    strategy: Strategy
    classes: ReplicaClasses
    fused: Node | None = None
    """For a psum, the contraction that it sums."""


@dataclasses.dataclass(frozen=True)
class DeviceLoop:
    """A loop that runs `nodes` for one replica class after another."""

    classes: ReplicaClasses
    nodes: list[Node] = dataclasses.field(default_factory=list)
    live_outs: list[Var] = dataclasses.field(default_factory=list)
    """The results that are needed after the loop."""
    sums: list[Node] = dataclasses.field(default_factory=list)
    """The psums of the nodes' results, which the loop accumulates as it goes."""


def plan(block: Block, active: ReplicaClasses, batch_limit: int) -> Iterator[NodeStep | DeviceLoop]:
    """Returns the block's steps in order. `active` has the classes of the active devices' mask."""
    return _Planner(block, active, batch_limit).steps()


class _Planner:
    def __init__(self, block: Block, active: ReplicaClasses, batch_limit: int) -> None:
        self._block = block
        self._active = active
        self._batch_limit = batch_limit
        self._activation_limit = batch_limit * _ACTIVATION_FACTOR
        self._limit = batch_limit  # It rises to the size of values that are stored anyway.
        self._replicated = ReplicaClasses.replicated(len(active.class_of))
        self._varying = ReplicaClasses.varying(len(active.class_of))
        self._users: dict[Var, list[Node | None]] = collections.defaultdict(list)
        for node in block.nodes:
            for var in node.inputs:
                self._users[var].append(node)
        for var in block.results:
            self._users[var].append(None)

        self._strategies: dict[Node, Strategy] = {}
        self._classes: dict[Node, ReplicaClasses] = {}
        self._fused: dict[Node, Node] = {}
        self._oversized: set[Var] = set()  # Values computed from oversized ones count too.
        # Each stage runs its loops, and then its other ops in the program's order.
        self._stages: dict[Node, int] = {}
        for node in block.nodes:
            self._choose(node)
        self._schedule()

    def steps(self) -> Iterator[NodeStep | DeviceLoop]:
        loops: dict[int, dict[ReplicaClasses, DeviceLoop]] = collections.defaultdict(dict)
        singles: dict[int, list[NodeStep]] = collections.defaultdict(list)
        summed: set[Node] = set()
        for node in self._block.nodes:
            stage, strategy, classes = self._place(node)
            if strategy is Strategy.LOOPED:
                loop = loops[stage].setdefault(classes, DeviceLoop(classes))
                summed.update(self._add_to(loop, node))
            elif strategy is not Strategy.FUSED_INTO_PSUM and node not in summed:
                singles[stage].append(NodeStep(node, strategy, classes, self._fused.get(node)))
        for stage in sorted({*loops, *singles}):
            yield from loops[stage].values()
            yield from singles[stage]

    def _place(self, node: Node) -> tuple[int, Strategy, ReplicaClasses]:
        return self._stages[node], self._strategies[node], self._classes[node]

    def _choose(self, node: Node) -> None:
        start = self._varying if node.has_effects else self._replicated
        classes = joint_classes([*node.inputs, *node.results], start)
        strategy = self._strategy(node, classes)
        self._strategies[node] = strategy
        self._classes[node] = classes | self._active if strategy is Strategy.LOOPED else classes

    def _strategy(self, node: Node, classes: ReplicaClasses) -> Strategy:
        if node.needs_all_devices or node.table is not None:
            return Strategy.CROSS_DEVICE
        if classes.count == 1:
            return Strategy.ONCE
        # In a loop, an update would copy the whole of the array that it goes into.
        inputs = node.inputs[:1] if node.kind == "dynamic_update_slice" else node.inputs
        if self._oversized.isdisjoint(inputs):
            if node.kind in contractions.KINDS and self._fuse_into_psum(node, classes):
                return Strategy.FUSED_INTO_PSUM
            limit = self._limit_for(node, classes)
            if all(var.elements <= limit or self._is_stored(var) for var in node.results):
                if batching.applies_to(node):
                    return Strategy.BATCHED
                is_uniform = node.kind in CONTROL_FLOW and node.predicate.classes.count == 1
                return Strategy.CROSS_DEVICE if is_uniform else Strategy.LOOPED
        self._oversized.update(node.results)
        return Strategy.LOOPED

    def _limit_for(self, node: Node, classes: ReplicaClasses) -> int:
        """Returns the most elements that a result of `node` may have without being oversized."""
        largest = max((var.elements for var in node.inputs), default=0)
        # These devices compute different parts of one product, as a single device would.
        if node.kind in (*dots.KINDS, convolutions.KIND) and classes.count == math.prod(
            var.classes.count for var in node.operands
        ):
            largest = max(largest, min(node.results[0].elements, self._activation_limit))
        self._limit = max(self._limit, min(largest, self._activation_limit))
        return max(self._limit, largest)

    def _is_stored(self, var: Var) -> bool:
        """Returns whether `var` is needed for all devices at once, so that no loop can save it."""
        return any(
            user is None or (user.needs_all_devices and not _terms(user, var.classes))
            for user in self._users[var]
        )

    def _fuse_into_psum(self, node: Node, classes: ReplicaClasses) -> bool:
        result = node.results[0]
        psum, *others = self._users[result] or [None]
        terms = _terms(psum, classes) if psum and not others else None
        if not psum or not terms or terms.devices.size != classes.count:
            return False
        if not contractions.can_sum(node, terms, self._batch_limit):
            return False
        self._fused[psum] = node
        return True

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
        # An oversized value is computed in the loop that uses it, so that it need not be stored.
        for node in reversed(self._block.nodes):
            users = [user for var in node.results for user in self._users[var]]
            if users and self._oversized.issuperset(node.results) and not node.has_effects:
                self._stages[node] = min(
                    self._stages[user] - self._gap(node, user) if user else self._stages[node]
                    for user in users
                )

    def _gap(self, earlier: Node, later: Node) -> int:
        """Returns the least number of stages by which `later` must follow `earlier`."""
        is_same_loop = (
            self._strategies[earlier] is Strategy.LOOPED
            and self._classes[earlier] == self._classes[later]
        )
        return int(self._strategies[later] is Strategy.LOOPED and not is_same_loop)

    def _add_to(self, loop: DeviceLoop, node: Node) -> list[Node]:
        """Adds `node` to the loop, and returns the psums that the loop takes over with it."""
        loop.nodes.append(node)
        place = (self._stages[node], Strategy.LOOPED, loop.classes)
        sums = []
        for var in node.results:
            outside = []
            for user in self._users[var]:
                if user and self._can_accumulate(user, loop.classes):
                    sums.append(user)
                elif not user or self._place(user) != place:
                    outside.append(user)
            if outside:
                loop.live_outs.append(var)
        loop.sums.extend(sums)
        return sums

    def _can_accumulate(self, node: Node, classes: ReplicaClasses) -> bool:
        """Returns whether `node` is a psum in which each of `classes` adds to just one result."""
        terms = _terms(node, classes)
        # If only some groups are active, the sums of the others stay zero, and must not be used in
        # place of theirs.
        if terms is None or terms.results != node.results[0].classes:
            return False
        return sorted(classes.class_of[terms.devices].flat) == [*range(classes.count)]


def _terms(node: Node, classes: ReplicaClasses) -> reductions.ReductionTerms | None:
    """Returns the node's terms if it is a psum over groups of one size, and otherwise None."""
    psum = node.exchange
    if isinstance(psum, reductions.AllReduce) and psum.sums_numbers(node.results[0].element):
        terms = reductions.terms(psum.groups, classes)
        return terms if terms.is_full else None
    return None
