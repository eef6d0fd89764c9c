"""Moves exchanges up, past the ops that they commute with, and into loops and branches.

If all that ever happens to a value is one exchange, whether at once or after ops that commute with
it, the program may as well compute the exchanged value in its place. Such a value is *hoisted*
over. A `Rule` says which exchanges move and what they commute with.
"""

import abc
import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import contractions
from pocketpod.executors.fold.exchanges import Convert, Exchange
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var

Pending = TypeVar("Pending", bound=Hashable)
"""A rule's description of an exchange that is yet to be applied to a value."""

_LEFT_OVER = contractions.KINDS | {"broadcast_in_dim"}


class Rule(abc.ABC, Generic[Pending]):
    @abc.abstractmethod
    def pending(self, node: Node) -> Pending | None:
        """Describes the node's exchange, if it is one that this rule moves."""

    @abc.abstractmethod
    def commute(self, node: Node, pending: Pending) -> Mapping[int, Pending] | None:
        """Returns the exchanges of operands that can replace one of the result, if any can."""

    @abc.abstractmethod
    def is_goal(self, var: Var) -> bool:
        """Returns whether it pays to move an exchange as far as `var`."""

    @abc.abstractmethod
    def exchange(self, op: ir.Operation, var: Var, pending: Pending) -> Sequence[Node]:
        """Returns nodes that apply the exchange to `var`, past which it could not be moved."""

    def remainder(self, node: Node, passed: Pending | None) -> Exchange | None:
        """Returns what is left of a node whose operand is now exchanged, or None to keep its op.

        `passed` is the exchange that has moved past the node, or None if the node's own has moved.
        """
        return Convert(node.results[0].element) if node.exchange else None

    def needs(self, pending: Pending) -> Iterable[Var]:
        """Returns the other values that the exchange uses. It cannot move above them."""
        return ()

    def dims(self, var: Var, pending: Pending) -> list[int]:
        """Returns the dimensions that `var` has after the exchange."""
        return var.dims

    def element(self, var: Var) -> ir.Type:
        """Returns the element type of `var` as an operand or a result of an op that is passed."""
        return var.element

    def may_run(self, pending: Pending, active: ReplicaClasses) -> bool:
        """Returns whether the exchange may be in a block whose mask has the classes `active`."""
        return True


def hoist(
    function: ir.Operation, block: Block, rule: Rule[Pending], devices: int, batch_limit: int
) -> bool:
    """Moves the rule's exchanges in a function's block. Returns whether any has moved.

    An op whose types change is copied to the end of `function`, since an inlined op stands for all
    of its calls. The copy is not valid there, so the function must be erased after emitting.
    """
    hoister = _Hoister(_Uses(block, ReplicaClasses.replicated(devices)), rule, batch_limit)
    with ir.InsertionPoint.at_block_terminator(function.regions[0].blocks[0]):
        return bool(hoister.hoisted) and hoister.rewrite(block, function)


class _Use(NamedTuple):
    """An operand of a node, or a result of a block."""

    user: Node | Block
    position: int

    @property
    def var(self) -> Var:
        user = self.user
        return (user.inputs if isinstance(user, Node) else user.results)[self.position]


class _Uses:
    """Lists where values are used. A loop's arguments and results at one position count as one."""

    def __init__(self, block: Block, replicated: ReplicaClasses) -> None:
        self.nodes: list[Node] = []
        self.of: dict[Var, list[_Use]] = collections.defaultdict(list)
        self.copied: dict[Var, list[_Use]] = {}
        """For a result of control flow or of a barrier, the uses whose values it takes."""
        self.active: dict[Node | Block, ReplicaClasses] = {}
        """The classes of the mask that says which devices reach a node or a block."""
        self._loop_results: dict[Var, Var] = {}
        self._scopes: dict[Var, tuple[Block, int]] = {}
        self._ends: dict[Block, int] = {}
        self._indices: dict[Node, int] = {}
        self._visit(block, replicated)

    def is_visible(self, var: Var, node: Node) -> bool:
        """Returns whether `node` could use `var`, since it comes later and in the same scope."""
        block, start = self._scopes[var]
        return start <= self._indices[node] < self._ends[block]

    def leader(self, var: Var) -> Var:
        """Returns the loop's result for an argument of a loop, and otherwise `var` itself."""
        return self._loop_results.get(var, var)

    def _visit(self, block: Block, active: ReplicaClasses) -> None:
        self.active[block] = active
        self._scopes.update(dict.fromkeys(block.arguments, (block, len(self.nodes))))
        for node in block.nodes:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
            self.active[node] = active
            self._add(node, node.operands if node.kind in CONTROL_FLOW else node.inputs)
            if node.kind in CONTROL_FLOW:
                self._visit_control_flow(node, active | node.predicate.classes)
            elif node.kind == "optimization_barrier" and not _has_tuples(node.op):
                self.copied.update((var, [_Use(node, i)]) for i, var in enumerate(node.results))
            self._scopes.update(dict.fromkeys(node.results, (block, len(self.nodes))))
        self._ends[block] = len(self.nodes)
        self._add(block, block.results)

    def _visit_control_flow(self, node: Node, active: ReplicaClasses) -> None:
        sources: Sequence[Node | Block] = (
            [node, node.blocks[1]] if node.kind == "while" else node.blocks
        )
        for i, var in enumerate(node.results):
            self.copied[var] = [_Use(source, i) for source in sources]
        for inner in node.blocks:
            self._loop_results.update(zip(inner.arguments, node.results, strict=False))
            self._visit(inner, active)

    def _add(self, user: Node | Block, variables: Iterable[Var]) -> None:
        for i, var in enumerate(variables):
            self.of[self.leader(var)].append(_Use(user, i))


class _Hoister(Generic[Pending]):
    """Takes every exchange as far as it could go, and then takes back the moves that fail."""

    def __init__(self, uses: _Uses, rule: Rule[Pending], batch_limit: int) -> None:
        self._uses, self._rule, self._batch_limit = uses, rule, batch_limit
        self.hoisted: dict[Var, Pending] = {}
        self._wanted: dict[_Use, Pending] = {}  # These uses take the exchanged value.
        self._sources: dict[Var, list[_Use]] = {}  # A hoisted value is made from these uses.
        self._advance()
        self._retreat(var for var in self.hoisted if not self._is_only_exchanged(var))
        while pointless := self._without_goal() or self._in_loops_to_keep_whole():
            self._retreat(pointless)

    def _var(self, use: _Use) -> Var:
        return self._uses.leader(use.var)

    def _advance(self) -> None:
        for node in self._uses.nodes:
            pending = self._rule.pending(node)
            if pending is not None and self._rule.may_run(pending, self._uses.active[node]):
                self._wanted[_Use(node, 0)] = pending
        queue = list(self._wanted)
        while queue:
            use = queue.pop()
            var, pending = self._var(use), self._wanted[use]
            if var not in self.hoisted and (sources := self._pass(var, pending)) is not None:
                self.hoisted[var], self._sources[var] = pending, list(sources)
                self._wanted.update(sources)
                queue += sources

    def _pass(self, var: Var, pending: Pending) -> dict[_Use, Pending] | None:
        node = var.producer
        if not node or not all(self._uses.is_visible(v, node) for v in self._rule.needs(pending)):
            return None
        if var in self._uses.copied:
            sources = dict.fromkeys(self._uses.copied[var], pending)
        elif (operands := self._rule.commute(node, pending)) is not None:
            sources = {_Use(node, i): each for i, each in operands.items()}
        else:
            return None
        active = self._uses.active
        may_run = (self._rule.may_run(each, active[use.user]) for use, each in sources.items())
        return sources if all(may_run) else None

    def _is_only_exchanged(self, var: Var) -> bool:
        return all(self._wanted.get(use) == self.hoisted[var] for use in self._uses.of[var])

    def _retreat(self, variables: Iterable[Var]) -> None:
        """Leaves these values as they are, and so also those that they are made from."""
        queue = list(variables)
        while queue:
            if (var := queue.pop()) in self.hoisted:
                del self.hoisted[var]
                for use in self._sources[var]:
                    del self._wanted[use]
                    queue.append(self._var(use))

    def _without_goal(self) -> list[Var]:
        """Returns the hoisted values that are not made from any goal of the rule's."""
        made_from = collections.defaultdict(list)
        for var in self.hoisted:
            for use in self._sources[var]:
                made_from[self._var(use)].append(var)
        queue = [var for var in {*made_from, *self.hoisted} if self._rule.is_goal(var)]
        paying = {var for var in queue if var in self._uses.copied or not self._sources.get(var)}
        while queue:
            new = [var for var in made_from[queue.pop()] if var not in paying]
            paying.update(new)
            queue += new
        return [var for var in self.hoisted if var not in paying]

    def _in_loops_to_keep_whole(self) -> list[Var]:
        """Returns the hoisted results of loops that had better run for one device at a time.

        With an exchange in it, a loop would hold its other large results for all devices at once.
        """
        return [
            var
            for node in self._uses.nodes
            if not node.needs_all_devices
            and any(
                v.outgrows_loop(self._batch_limit) for v in node.results if v not in self.hoisted
            )
            for var in node.results
            if var in self.hoisted
        ]

    def rewrite(self, block: Block, owner: ir.Operation) -> bool:
        """Applies the moves to a block of the op `owner`, and returns whether it has changed."""
        nodes: list[Node] = []
        exchanged: dict[tuple[Var, Pending | None], Var] = {}

        def operand(use: _Use, *, converts: bool = False) -> Var:
            var, pending = use.var, self._wanted.get(use)
            if self._var(use) in self.hoisted:
                return var
            if pending is None and (not converts or self._rule.element(var) == var.element):
                return var
            if (var, pending) not in exchanged:
                nodes.extend(self._exchange(owner, var, pending))
                exchanged[var, pending] = nodes[-1].results[0]
            return exchanged[var, pending]

        is_changed = False
        for var in block.arguments:
            self._retype(var)
        for node in block.nodes:
            is_passed = any(var in self.hoisted for var in node.results)
            for var in node.results:
                self._retype(var)
            uses = [_Use(node, i) for i in range(len(node.operands))]
            if node.kind in CONTROL_FLOW:
                node.operands = [*map(operand, uses)]
                is_changed |= self._rewrite_blocks(node, is_passed=is_passed)
            elif is_passed or (node.exchange and self._var(uses[0]) in self.hoisted):
                if remainder := self._rule.remainder(node, self.hoisted.get(node.results[0])):
                    use = next((use for use in uses if use in self._wanted), uses[0])
                    node.become(remainder, operand(use))
                else:
                    converts = not any(var in self._uses.copied for var in node.results)
                    node.operands = [operand(use, converts=converts) for use in uses]
                    node.retype_op()
                is_changed = True
            nodes.append(node)
        block.results = [operand(_Use(block, i)) for i in range(len(block.results))]
        block.nodes = _without_dead_ops(nodes, block.results) if is_changed else nodes
        return is_changed

    def _rewrite_blocks(self, node: Node, *, is_passed: bool) -> bool:
        if not any([is_passed, *(self.rewrite(inner, node.op) for inner in node.blocks)]):
            return False
        # Control flow that has changed must be emitted from its blocks, and not copied.
        node.needs_all_devices = True
        node.captured = {}
        node.free_variables = [var for inner in node.blocks for var in inner.free_variables()]
        return True

    def _retype(self, var: Var) -> None:
        if (pending := self.hoisted.get(self._uses.leader(var))) is not None:
            var.retype(self._rule.dims(var, pending), self._rule.element(var))

    def _exchange(self, op: ir.Operation, var: Var, pending: Pending | None) -> Sequence[Node]:
        if pending is not None:
            return self._rule.exchange(op, var, pending)
        result = Var(ops.tensor(var.dims, self._rule.element(var)), var.classes)
        return [Node.of_exchange(op, Convert(result.element), var, result)]


def _without_dead_ops(nodes: Sequence[Node], results: Iterable[Var]) -> list[Node]:
    """Drops the large ops that a move can leave unused, for which a loop would be planned."""
    used, kept = set(results), []
    for node in reversed(nodes):
        if node.kind not in _LEFT_OVER or not used.isdisjoint(node.results):
            used.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _has_tuples(op: ir.Operation) -> bool:
    return any(isinstance(result.type, ir.TupleType) for result in op.results)
