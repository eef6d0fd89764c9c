"""Runs a program on many cores that take turns, although XLA's code cannot be suspended.

The program is cut into basic blocks wherever it yields, and so is the control flow around such a
place. A loop then runs whichever block the machine names, for whichever core. A value that outlives
its block is spilled to a buffer of the core's.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pocketpod.tpu.kernels import jaxprs
from pocketpod.tpu.kernels.machine import YIELD, Machine
from pocketpod.tpu.kernels.views import Buffer, Index, View

_END, _START = 0, 1
"""A core's program starts and ends at these labels, as in xla_plugin/kernels/scheduler.h."""

_MOST_BRANCHES = 16


@dataclasses.dataclass(eq=False)
class _Cell:
    """A value of the program's."""

    value: Any
    block: int | None = None
    """The label of the block in which `value` can be used, or None if it can be used in all."""
    slot: Buffer | None = None


_Blocks = Generator[Index, None, list[_Cell]]
"""This ends a block at each `yield`, with the label to go on at. It returns a jaxpr's results."""


def interleave(machine: Machine, program: Callable[[], None]) -> None:
    """Runs `program` on each of the machine's cores."""
    cutter = _Cutter(machine)
    blocks = cutter.cut(jax.make_jaxpr(program)())
    for slot in cutter.slots:
        machine.declare(slot)
    dispatch = functools.partial(_dispatch, [blocks[label] for label in sorted(blocks)])
    lax.while_loop(
        lambda label: label != _END, lambda label: dispatch(label - _START), jnp.int32(_START)
    )


def _dispatch(blocks: Sequence[core.ClosedJaxpr], index: jax.Array) -> Any:
    """Runs one of the blocks through a tree of branches. XLA compiles one wide branch slowly."""
    if len(blocks) == 1:
        return core.jaxpr_as_fun(blocks[0])()[0]
    size = -(-len(blocks) // _MOST_BRANCHES)
    groups = (blocks[i : i + size] for i in range(0, len(blocks), size))
    branches = [functools.partial(_dispatch, group) for group in groups]
    return lax.switch(lax.div(index, jnp.int32(size)), branches, lax.rem(index, jnp.int32(size)))


class _Cutter:
    def __init__(self, machine: Machine) -> None:
        self.slots: list[Buffer] = []
        self._machine = machine
        self._labels = itertools.count(_START + 1)
        self._current = _START
        self._scopes: list[dict[core.Var, _Cell]] = []
        self._yields = jaxprs.finder(lambda equation: equation.primitive is YIELD)

    def cut(self, program: core.ClosedJaxpr) -> dict[int, core.ClosedJaxpr]:
        """Returns the blocks by their labels. Each returns the label of the next."""

        def whole() -> Generator[Index, None, None]:
            yield from self._evaluate(program, [])
            self._current = _END
            yield self._machine.switch_core(_END)

        self._machine.line = ""
        ends, blocks = whole(), {}
        while (label := self._current) != _END:
            blocks[label] = jax.make_jaxpr(lambda: jnp.asarray(next(ends), jnp.int32))()
        return blocks

    def _evaluate(self, closed: core.ClosedJaxpr, arguments: Sequence[_Cell]) -> _Blocks:
        jaxpr = closed.jaxpr
        variables = *jaxpr.constvars, *jaxpr.invars
        scope = dict(zip(variables, (*map(_Cell, closed.consts), *arguments), strict=True))
        self._scopes.append(scope)

        def cells(atoms: Iterable[Any]) -> list[_Cell]:
            return [_Cell(a.val) if isinstance(a, core.Literal) else scope[a] for a in atoms]

        last_uses = jaxprs.last_uses(jaxpr)
        for i, equation in enumerate(jaxpr.eqns):
            results = yield from self._apply(equation, cells(equation.invars))
            scope.update(zip(equation.outvars, results, strict=True))
            for var in (*equation.invars, *equation.outvars):
                if not isinstance(var, core.Literal) and last_uses.get(var, i) == i:
                    scope.pop(var, None)
        self._scopes.pop()
        return cells(jaxpr.outvars)

    def _apply(self, equation: core.JaxprEqn, operands: Sequence[_Cell]) -> _Blocks:
        if not self._yields(equation):
            results = jaxprs.bind(equation, [*map(self._read, operands)])
            return [_Cell(each, self._current) for each in results]
        if equation.primitive is YIELD:
            label = next(self._labels)
            yield from self._leave(lambda: self._machine.switch_core(label), then=label)
            return [_Cell(jnp.uint32(0), label)]
        results = [self._new_slot(var.aval) for var in equation.outvars]
        if equation.primitive is core.primitives.while_p:
            yield from self._loop(operands, results, **equation.params)
        else:
            yield from self._branch(operands, results, equation.params["branches"])
        return [_Cell(None, _END, slot) for slot in results]

    def _loop(
        self,
        operands: Sequence[_Cell],
        state: Sequence[Buffer],
        *,
        cond_jaxpr: core.ClosedJaxpr,
        cond_nconsts: int,
        body_jaxpr: core.ClosedJaxpr,
        body_nconsts: int,
    ) -> Generator[Index, None, None]:
        head, body, after = itertools.islice(self._labels, 3)
        constants = cond_nconsts + body_nconsts
        carried = [_Cell(None, _END, slot) for slot in state]
        self._assign(state, operands[constants:])
        yield from self._leave(lambda: head, then=head)
        (repeats,) = yield from self._evaluate(cond_jaxpr, [*operands[:cond_nconsts], *carried])
        yield from self._leave(lambda: jnp.where(self._read(repeats), body, after), then=body)
        arguments = [*operands[cond_nconsts:constants], *carried]
        self._assign(state, (yield from self._evaluate(body_jaxpr, arguments)))
        yield from self._leave(lambda: head, then=after)

    def _branch(
        self,
        operands: Sequence[_Cell],
        results: Sequence[Buffer],
        branches: Sequence[core.ClosedJaxpr],
    ) -> Generator[Index, None, None]:
        first, *later = itertools.islice(self._labels, len(branches) + 1)
        yield from self._leave(lambda: first + self._read(operands[0]), then=first)
        for branch, following in zip(branches, later, strict=True):
            self._assign(results, (yield from self._evaluate(branch, operands[1:])))
            yield from self._leave(lambda: later[-1], then=following)

    def _leave(self, target: Callable[[], Index], *, then: int) -> Generator[Index, None, None]:
        """Ends the current block with a jump to `target`, and goes on to trace the block `then`."""
        for cell in (cell for scope in self._scopes for cell in scope.values()):
            if cell.block == self._current and cell.slot is None:
                cell.slot = self._new_slot(jax.typeof(cell.value))
                self._machine.store(View.of(cell.slot), cell.value)
        label = target()
        self._current = then
        yield label

    def _read(self, cell: _Cell) -> Any:
        if cell.slot is not None and cell.block != self._current:
            cell.value, cell.block = self._machine.load(View.of(cell.slot)), self._current
        return cell.value

    def _assign(self, slots: Sequence[Buffer], cells: Sequence[_Cell]) -> None:
        for slot, value in zip(slots, [*map(self._read, cells)], strict=True):
            self._machine.store(View.of(slot), value)

    def _new_slot(self, aval: Any) -> Buffer:
        self.slots.append(Buffer("a spilled value", aval.shape, aval.dtype))
        return self.slots[-1]
