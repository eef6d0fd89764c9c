"""Sums terms that each device first scales by a number of its own, such as its share of tokens.

The number is the term's *weight* in the sum. It is applied to an operand of the contraction that
makes the term, so that the contraction and its psum can still be computed as one op.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import ReplicaClasses, ReplicaGroups
from pocketpod.executors.fold import contractions, reductions, scatters
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var


class Factor(NamedTuple):
    """A scalar that differs between devices, by which an op multiplies or divides an array."""

    scalar: Var
    kind: str
    array: int
    """The array's index among the op's operands."""

    @classmethod
    def of(cls, node: Node) -> Self | None:
        if node.kind not in ("divide", "multiply"):
            return None
        for array in (0, 1) if node.kind == "multiply" else (0,):
            scalar = node.operands[1 - array]
            while scalar.producer and scalar.producer.kind == "broadcast_in_dim":
                (scalar,) = scalar.producer.operands
            is_scalar = math.prod(scalar.dims) == 1 < math.prod(node.results[0].dims)
            if is_scalar and scalar.classes.count > 1 and isinstance(scalar.element, ir.FloatType):
                return cls(scalar, node.kind, array)
        return None


def compute_factors_first(block: Block, least_elements: float) -> None:
    """Moves the factors of large arrays to the start of their blocks, with all that they need.

    A weight can go only into the loops and the contractions that come after its factors.
    """
    for node in block.nodes:
        for inner in node.blocks if node.kind in CONTROL_FLOW else ():
            compute_factors_first(inner, least_elements)
    factors = (
        Factor.of(n) for n in block.nodes if any(v.elements > least_elements for v in n.results)
    )
    producers = dict.fromkeys(factor.scalar.producer for factor in factors if factor)
    if not producers:
        return
    effects = [node for node in block.nodes if node.has_effects]
    previous_effect = dict(zip(effects[1:], effects, strict=False))
    waiting, ordered = {node: i for i, node in enumerate(block.nodes)}, []
    for producer in producers:
        queue, needed = [producer], {}
        while queue:
            if (each := queue.pop()) and each in waiting:
                needed[waiting.pop(each)] = each
                queue += [previous_effect.get(each), *(var.producer for var in each.inputs)]
        ordered += [needed[i] for i in sorted(needed)]
    block.nodes = [*ordered, *waiting]


class Builder:
    """Builds the nodes of a sum over `groups`, all of which compute in the type `element`."""

    def __init__(self, op: ir.Operation, groups: ReplicaGroups, element: ir.Type) -> None:
        self.nodes: list[Node] = []
        self._op, self._groups, self._element = op, groups, element

    def psum(self, var: Var) -> Var:
        psum = reductions.AllReduce(self._groups, "add", self._element)
        result = Var(ops.tensor(var.dims, self._element), var.classes)
        self.nodes.append(Node.of_exchange(self._op, psum, var, result))
        return result

    def weighted_psum(self, var: Var, factors: Sequence[Factor]) -> Var:
        weight = self._number(1)
        for factor in factors:
            scalar = self._apply(lambda x: ops.reshape(x, []), self._widened(factor.scalar))
            weight = self._elementwise(factor.kind, weight, scalar)
        if self._groups.agree_on(var.classes):
            return self._scaled(var, self.psum(weight))
        node = var.producer
        if node is None or (operands := self._weighted_operands(node, weight)) is None:
            return self.psum(self._scaled(var, weight))
        term = Var(ops.tensor(var.dims, self._element), var.classes)
        self.nodes.append(dataclasses.replace(node, operands=operands, results=[term]))
        self.nodes[-1].retype_op()
        return self.psum(term)

    def _weighted_operands(self, node: Node, weight: Var) -> list[Var] | None:
        """Returns the operands with which a contraction gives its result times `weight`."""
        if node.kind not in contractions.KINDS or "algorithm" in node.op.attributes:
            return None
        if node.kind == scatters.KIND:
            array, groups = node.operands[0], self._groups
            if not (node.adds and groups.is_full and groups.agree_on(array.classes)):
                return None
            _, starts, updates = node.operands
            # With the mean weight the sum is the same, and the devices still share the array.
            mean = self._elementwise("divide", self.psum(weight), self._number(groups.size))
            return [self._scaled(array, mean), starts, self._scaled(updates, weight)]
        smaller = min(node.operands, key=lambda var: math.prod(var.dims))
        chosen = node.operands.index(smaller)
        return [
            self._scaled(var, weight) if i == chosen else self._widened(var)
            for i, var in enumerate(node.operands)
        ]

    def _scaled(self, var: Var, scalar: Var) -> Var:
        repeated = self._apply(lambda x: ops.broadcast(x, var.dims), scalar)
        return self._elementwise("multiply", self._widened(var), repeated)

    def _number(self, value: int) -> Var:
        return self._widened(self._apply(lambda: ops.constant(value)))

    def _widened(self, var: Var) -> Var:
        return self._apply(lambda x: ops.convert(x, self._element), var)

    def _elementwise(self, kind: str, *operands: Var) -> Var:
        return self._apply(functools.partial(ops.elementwise, kind), *operands)

    def _apply(self, emit: Callable[..., Value], *operands: Var) -> Var:
        """Appends a node for the one op that `emit` writes, unless that returns its operand."""
        placeholders = [ops.zeros(var.dims, var.element) for var in operands]
        value = emit(*placeholders)
        if value in placeholders:
            return operands[0]
        op = value.owner.operation
        result = Var(value.type, ReplicaClasses.replicated(len(self._groups.group)))
        self.nodes.append(Node(op, op.name.removeprefix("stablehlo."), operands, [result]))
        return result
