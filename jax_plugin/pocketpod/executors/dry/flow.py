"""Finds which of a module's values can be computed, and which of those are needed."""

import collections
import math
from collections.abc import Collection, Iterable
from typing import Any

from jax.extend.mlir import ir

from pocketpod import hlo
from pocketpod.compat import emulation
from pocketpod.compat.dry import UNCOMPUTED_CONSTANT
from pocketpod.compiler import intermediates
from pocketpod.compiler.stablehlo import callee_of, inline, inputs_of, name_of
from pocketpod.executors.fold import foldability

Node = Any
"""A value or an op. The op of a loop or a branch stands for its decision to run a region."""

WHILE = "stablehlo.while"
BRANCHES = ("stablehlo.case", "stablehlo.if")
BARRIER = "stablehlo.optimization_barrier"
SHARD_MAP = "sdy.manual_computation"


class Dataflow:
    """The dependencies of main's values. Building it inlines main's calls, in place.

    Tokens carry no data, so they are never uncomputed, and they pass through uncomputed ops.
    """

    def __init__(self, module: ir.Module, limit: int, uncomputed: Collection[int]) -> None:
        """Marks as uncomputed the given parameters, arrays above `limit` bytes, and their users."""
        self._symbols = ir.SymbolTable(module.operation)
        self._limit = limit
        self._needs: dict[Node, list[Node]] = {}
        self._tokens: set[Node] = set()
        self._effects: list[Node] = []
        self.main = self._symbols["main"].operation
        body = self.main.regions[0].blocks[0]
        self._parameters = list(body.arguments)
        self._uncomputed: set[Node] = {self._parameters[i] for i in uncomputed}
        for parameter in self._parameters:
            self._add(parameter, [])
        self._results = self._read(body, [])
        self._propagate_uncomputed()

    def computable(self) -> list[int]:
        return [i for i, result in enumerate(self._results) if result not in self._uncomputed]

    def needed(self, results: Iterable[int], *, with_effects: bool) -> set[Node]:
        goals = [self._results[i] for i in results]
        pending = [*goals, *self._effects, *self._tokens] if with_effects else goals
        needed = set()
        while pending:
            node = pending.pop()
            if node not in needed and node not in self._uncomputed:
                needed.add(node)
                pending.extend(self._needs[node])
        return needed

    def parameters_in(self, needed: set[Node]) -> list[int]:
        return [i for i, parameter in enumerate(self._parameters) if parameter in needed]

    def _add(self, value: Node, needs: list[Node]) -> None:
        self._needs[value] = needs
        if is_token(value):
            self._tokens.add(value)
        elif _bytes(value.type) > self._limit and not _is_intermediate(value):
            self._uncomputed.add(value)

    def _read(self, block: ir.Block, context: list[Node]) -> list[Node]:
        """Reads a block and returns its results. `context` has the op that owns it, if any."""
        pending = [view.operation for view in block.operations][::-1]
        while len(pending) > 1:
            op = pending.pop()
            if op.name == "func.call" and not self._is_kernel(op):
                pending.extend(reversed(inline(op, self._symbols)))
            elif op.name == WHILE:
                self._read_loop(op, context)
            elif op.name in BRANCHES:
                self._needs[op] = [*context, *op.operands]
                self._join(op, [self._read(region.blocks[0], [op]) for region in op.regions])
            elif op.name == SHARD_MAP:
                self._needs[op], body = context, op.regions[0].blocks[0]
                for argument, operand in zip(body.arguments, op.operands, strict=True):
                    self._add(argument, [operand])
                self._join(op, [self._read(body, [op])])
            elif op.name == BARRIER:
                self._needs[op] = context
                self._join(op, [list(op.operands)])
            else:
                self._read_plain(op, context)
        return list(pending[0].operands)

    def _join(self, op: ir.Operation, alternatives: list[list[Node]]) -> None:
        for result, *sources in zip(op.results, *alternatives, strict=True):
            self._add(result, [op, *sources])

    def _read_loop(self, op: ir.Operation, context: list[Node]) -> None:
        condition, body = (region.blocks[0] for region in op.regions)
        for block in (condition, body):
            for argument, result in zip(block.arguments, op.results, strict=True):
                self._add(argument, [result])
        self._needs[op] = [*context, *self._read(condition, [op])]
        self._join(op, [list(op.operands), self._read(body, [op])])

    def _read_plain(self, op: ir.Operation, context: list[Node]) -> None:
        self._needs[op] = [*context, *inputs_of(op)]
        results = list(op.results)
        for result in results:
            self._add(result, [op])
        is_skipped = name_of(op) in (UNCOMPUTED_CONSTANT, hlo.KERNEL, emulation.MOSAIC_KERNEL)
        if is_skipped or not self._uncomputed.isdisjoint(results):
            self._uncomputed.add(op)
        elif foldability.has_effects(op):
            self._effects.append(op)

    def _is_kernel(self, call: ir.Operation) -> bool:
        """Returns whether the callee is an emulated op, which must run whole or not at all.

        The steps of a Pallas kernel share state.
        """
        callee = callee_of(call, self._symbols)
        return callee is not None and emulation.ATTRIBUTE in callee.attributes

    def _propagate_uncomputed(self) -> None:
        users = collections.defaultdict(list)
        for node, needs in self._needs.items():
            for need in needs:
                users[need].append(node)
        self._uncomputed -= self._tokens
        pending = list(self._uncomputed)
        while pending:
            for user in users.pop(pending.pop(), ()):
                if user not in self._uncomputed and user not in self._tokens:
                    self._uncomputed.add(user)
                    pending.append(user)


def is_token(value: Node) -> bool:
    type_ = value.type
    return not isinstance(type_, ir.RankedTensorType) and str(type_) == "!stablehlo.token"


def _is_intermediate(value: Node) -> bool:
    return isinstance(value, ir.OpResult) and intermediates.is_intermediate(value.owner.operation)


def _bytes(type_: ir.Type) -> int:
    if not isinstance(type_, ir.RankedTensorType):
        return 0
    element: Any = type_.element_type
    is_complex = isinstance(element, ir.ComplexType)
    bits = 2 * element.element_type.width if is_complex else getattr(element, "width", 8)
    if bits == 64 and isinstance(element, ir.IntegerType):
        bits = 32  # JAX's PRNG counts in 64 bits, which must not make a small array count as big.
    return math.prod(type_.shape) * int(-(-bits // 8))
