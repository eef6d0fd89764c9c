"""Moves psums up through linear ops, to the contractions that make each device's term.

There a psum and its contraction become one op, so that no device's own gradient is ever stored.
On the way, the sum is kept in the type that it is accumulated in.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from pocketpod.compiler.replica_classes import ReplicaClasses, ReplicaGroups
from pocketpod.executors.fold import (
    contractions,
    convolutions,
    dots,
    hoisting,
    reductions,
    weighted_sums,
)
from pocketpod.executors.fold.exchanges import AllSlice, Convert, Exchange
from pocketpod.executors.fold.graph import Block, Node, Var
from pocketpod.executors.fold.weighted_sums import Factor

# Each op is linear in these operands together, if devices agree on the others.
_LINEAR_IN: dict[str, slice] = {
    **dict.fromkeys(("add", "concatenate", "negate", "pad", "reduce", "subtract"), slice(None)),
    **dict.fromkeys(("broadcast_in_dim", "convert", "reshape", "reverse", "transpose"), slice(1)),
    **dict.fromkeys(("divide", "dynamic_slice", "gather", "reduce_precision", "slice"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(None, None, 2),
    "select": slice(1, None),
}
_PRODUCTS = frozenset(("multiply", convolutions.KIND, *dots.KINDS))
_BFLOAT16_BITS = {"exponent_bits": 8, "mantissa_bits": 7}
# Smaller terms cost too little to be worth another order of the arithmetic.
_SMALL_SHARE_OF_LIMIT = 1 / 64


class Sum(NamedTuple):
    """A psum over `groups`, of a term that each device first scales by its own `factors`."""

    groups: ReplicaGroups
    factors: tuple[Factor, ...] = ()


def prepare(block: Block, batch_limit: int) -> list["PendingSums"]:
    """Returns a rule for the groups of each psum. Large groups go first, to be summed at once."""
    found = dict.fromkeys(filter(None, map(_summed_groups, block.walk())))
    if found:
        weighted_sums.compute_factors_first(block, batch_limit * _SMALL_SHARE_OF_LIMIT)
    return [PendingSums(groups, batch_limit) for groups in sorted(found, key=lambda g: -g.size)]


class PendingSums(hoisting.Rule[Sum]):
    """Moves the sums over `groups`, also where they are a part of a psum over larger groups."""

    def __init__(self, groups: ReplicaGroups, batch_limit: int) -> None:
        self._groups, self._batch_limit = groups, batch_limit
        self._beyond = functools.cache(lambda larger: larger.beyond(groups))

    def pending(self, node: Node) -> Sum | None:
        groups = _summed_groups(node)
        return Sum(self._groups) if groups and self._beyond(groups) else None

    def commute(self, node: Node, pending: Sum) -> Mapping[int, Sum] | None:
        groups, factors = pending
        if earlier := _summed_groups(node):
            is_free = all(earlier.agree_on(factor.scalar.classes) for factor in factors)
            both = groups.after(earlier) if is_free and not self._beyond(earlier) else None
            return {0: Sum(both, factors)} if both else None
        if len(node.results) > 1 or groups.agree_on(node.results[0].classes):
            return None
        if factor := _own_factor(node, groups):
            return {factor.array: Sum(groups, (*factors, factor))}
        summed = _linear_operands(node, groups)
        element = self.element(node.results[0])
        for i, var in enumerate(node.operands):
            if i in summed:
                if not reductions.can_regroup(var.element) or self.element(var) != element:
                    return None
            elif not groups.agree_on(var.classes) or _is_infinite_factor(node, var):
                return None
        return dict.fromkeys(summed, pending) or None

    def needs(self, pending: Sum) -> Iterable[Var]:
        return (factor.scalar for factor in pending.factors)

    def is_goal(self, var: Var) -> bool:
        if var.producer is None or var.producer.kind not in contractions.KINDS:
            return var.outgrows_loop(self._batch_limit)
        inputs = (operand.elements for operand in var.producer.operands)
        return var.elements > max(self._batch_limit * _SMALL_SHARE_OF_LIMIT, *inputs)

    def exchange(self, op: ir.Operation, var: Var, pending: Sum) -> Sequence[Node]:
        builder = weighted_sums.Builder(op, pending.groups, self.element(var))
        if pending.factors:
            builder.weighted_psum(var, pending.factors)
        else:
            builder.psum(var)
        return builder.nodes

    def remainder(self, node: Node, passed: Sum | None) -> Exchange | None:
        if isinstance(node.exchange, AllSlice):
            return node.exchange
        groups, element = _summed_groups(node), node.results[0].element
        if groups and (rest := self._beyond(groups)) and rest.size > 1:
            return reductions.AllReduce(rest, "add", element)
        is_scaling = passed and _own_factor(node, passed.groups)
        return Convert(element) if is_scaling else super().remainder(node, passed)

    def element(self, var: Var) -> ir.Type:
        return reductions.accumulator(var.element)

    def may_run(self, pending: Sum, active: ReplicaClasses) -> bool:
        return pending.groups.agree_on(active)


def _summed_groups(node: Node) -> ReplicaGroups | None:
    """Returns the groups of a psum that may move, and None for any other node."""
    psum = node.exchange
    if isinstance(psum, reductions.AllReduce) and psum.reducer == "add":
        return psum.groups if reductions.can_regroup(node.operands[0].element) else None
    return None


def _own_factor(node: Node, groups: ReplicaGroups) -> Factor | None:
    """Returns the factor by which the op scales a term, if both differ within a group."""
    return None if any(groups.agree_on(var.classes) for var in node.operands) else Factor.of(node)


def _linear_operands(node: Node, groups: ReplicaGroups) -> Sequence[int]:
    """Returns the operands that the op is linear in, apart from rounding."""
    element, attributes = node.results[0].element, node.op.attributes
    if isinstance(node.exchange, Convert):
        return [0]
    if isinstance(split := node.exchange, AllSlice):
        return [0] if groups.agree_on(ReplicaClasses.from_labels(split.tiles)) else []
    if node.kind in _PRODUCTS:
        # The parts of a complex product make NaN of an infinite term.
        if isinstance(element, ir.ComplexType) or "algorithm" in attributes:
            return []
        return [int(groups.agree_on(node.operands[0].classes))]
    if node.kind not in _LINEAR_IN:
        return []
    if node.blocks and not (node.adds or (node.kind == "scatter" and node.overwrites)):
        return []
    if node.kind == "divide" and not isinstance(element, ir.FloatType):
        return []
    if node.kind == "reduce_precision" and any(
        ir.IntegerAttr(attributes[name]).value < bits for name, bits in _BFLOAT16_BITS.items()
    ):
        return []
    return range(len(node.operands))[_LINEAR_IN[node.kind]]


def _is_infinite_factor(node: Node, var: Var) -> bool:
    """Returns whether `var` is a constant that makes each term of `node` infinite."""
    return var.constant in ((0,) if node.kind == "divide" else (math.inf, -math.inf))
