"""Writes the one program that does what a graph does on every device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from pocketpod.compat import callbacks
from pocketpod.compiler.locations import source_of
from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import batching, device_loop, dots, ops, plan
from pocketpod.executors.fold.graph import Block, Node, Var
from pocketpod.executors.fold.ops import Value
from pocketpod.executors.fold.per_device import PerDeviceValue, load_all, store_all


@dataclasses.dataclass(frozen=True)
class _Active:
    """The devices that are in a branch or still in a loop. At least one is.

    The others may compute along, and their results are dropped. But they are kept from anything
    that could have an effect, fail or run for ever.
    """

    flags: PerDeviceValue
    slots: ReplicaClasses

    def also(self, outer: "_Active | None") -> "_Active":
        if outer is None:
            return self
        slots = self.slots | outer.slots
        both = ops.elementwise("and", self.flags.store(slots), outer.flags.store(slots))
        return _Active(PerDeviceValue.load(both, slots), slots)

    def any(self) -> Value:
        return ops.any_of(self.flags.store(self.slots))


class Emitter:
    def __init__(self, devices: int, batch_limit: int, host_callbacks: list[object]) -> None:
        """It may add to `host_callbacks`."""
        self._devices = np.arange(devices)
        self._one_slot = ReplicaClasses.one(devices)
        self._batch_limit = batch_limit
        self._host_callbacks = host_callbacks
        self._values: dict[Var, PerDeviceValue] = {}

    def block(
        self, block: Block, arguments: Sequence[PerDeviceValue], active: _Active | None = None
    ) -> list[PerDeviceValue]:
        values = self._values
        values.update(zip(block.arguments, arguments, strict=True))
        for step in plan.plan(block, active.slots if active else self._one_slot, self._batch_limit):
            if isinstance(step, plan.Loop):
                for total in step.sums:
                    self._check_attendance(total, active)
                values.update(device_loop.run(step, values, active.flags if active else None))
            else:
                with step.node.op.location:
                    values.update(zip(step.node.results, self._single(step, active), strict=True))
        return [values[var] for var in block.results]

    def _single(self, step: plan.Single, active: _Active | None) -> list[PerDeviceValue]:
        node = step.node
        if step.way is plan.Strategy.ONCE:
            return [
                *map(
                    PerDeviceValue, device_loop.run_once(node, lambda var: self._values[var].at(0))
                )
            ]
        if node.table is not None:
            (var,) = node.results
            table = ops.convert(ops.constant(node.table[var.slots.first]), var.element)
            return [
                PerDeviceValue.stack(ops.reshape(table, [var.slots.count, *var.dims]), var.slots.of)
            ]
        self._check_attendance(node, active)
        if step.absorbed:
            dot, *after = step.absorbed
            return [dots.summed(dot, self._operands(dot), after, node)]
        operands = self._operands(node)
        if node.exchange is not None:
            return [node.exchange.apply(operands[0], node.operands[0].slots)]
        if step.way is plan.Strategy.BATCHED:
            return batching.apply(node, operands, step.slots)
        if node.kind == "while":
            return self._while(node, operands, active)
        return self._branches(node, operands[0], active)

    def _operands(self, node: Node) -> list[PerDeviceValue]:
        return [self._values[var] for var in node.operands]

    def _while(
        self, node: Node, first: Sequence[PerDeviceValue], outer: _Active | None
    ) -> list[PerDeviceValue]:
        condition, body = node.blocks
        slots = [var.slots for var in body.arguments]
        going_slots = condition.results[0].slots

        def goes_on(state: Sequence[Value], active: _Active | None) -> Value:
            return self.block(condition, load_all(state, slots), active)[0].store(going_slots)

        def advance(state: Sequence[Value], active: _Active | None) -> list[Value]:
            return store_all(self.block(body, load_all(state, slots), active), slots)

        def still_in(going: Value) -> _Active:
            return _Active(PerDeviceValue.load(going, going_slots), going_slots).also(outer)

        def advance_some(going: Value, *state: Value) -> list[Value]:
            active, flags = still_in(going), PerDeviceValue.load(going, going_slots)
            after = advance(state, active)
            for i, (old, new) in enumerate(zip(body.arguments, body.results, strict=True)):
                if new is not old and not old.is_token:
                    after[i] = ops.select(flags.store(old.slots), after[i], state[i])
            return [ops.elementwise("and", going, goes_on(after, active)), *after]

        state = store_all(first, slots)
        if going_slots.count == 1:
            state = ops.while_loop(
                lambda *s: goes_on(s, outer), lambda *s: advance(s, outer), state
            )
        else:
            state = [goes_on(state, outer), *state]
            state = ops.while_loop(lambda going, *_: still_in(going).any(), advance_some, state)[1:]
        return load_all(state, slots)

    def _branches(
        self, node: Node, choice: PerDeviceValue, outer: _Active | None
    ) -> list[PerDeviceValue]:
        slots = [var.slots for var in node.results]
        types = [_stored_type(var) for var in node.results]
        choice_slots = node.operands[0].slots

        def take(branch: Block, active: _Active | None) -> Callable[[], list[Value]]:
            return lambda: store_all(self.block(branch, [], active), slots)

        def skip() -> list[Value]:
            blanks = zip(node.results, types, strict=True)
            return [ops.token() if v.is_token else ops.zeros(t.shape, v.element) for v, t in blanks]

        if choice_slots.count == 1:
            branches = [take(branch, outer) for branch in node.blocks]
            return load_all(ops.with_regions(node.kind, types, [choice.at(0)], [], branches), slots)

        results: list[Value] = []
        for branch, flags in zip(
            node.blocks, _takers(node, choice.store(choice_slots)), strict=True
        ):
            takers = PerDeviceValue.load(flags, choice_slots)
            active = _Active(takers, choice_slots).also(outer)
            taken = ops.with_regions("if", types, [active.any()], [], [take(branch, active), skip])
            results = [
                ops.token([new, old])
                if var.is_token
                else ops.select(takers.store(var.slots), new, old)
                for var, new, old in zip(node.results, taken, results, strict=False)
            ] or taken
        return load_all(results, slots)

    def _check_attendance(self, node: Node, active: _Active | None) -> None:
        """Makes the program fail where real devices would wait for ever."""
        awaited = node.exchange.awaited if node.exchange else None
        if active is None or awaited is None:
            return
        if np.array_equal(active.slots.of[awaited], active.slots.of):
            return
        absent = ops.compare(active.flags.at(self._devices), "NE", active.flags.at(awaited))
        index = len(self._host_callbacks)
        self._host_callbacks.append(functools.partial(_fail, node.op.name, source_of([node.op])))

        def fail() -> list[Value]:
            callbacks.emit_call(index)
            return []

        ops.with_regions("if", [], [ops.any_of(absent)], [], [fail, list])


def _fail(collective: str, source: str) -> None:
    raise RuntimeError(
        f"Only some devices of a group reached the {collective.removeprefix('stablehlo.')}"
        f"{source}, which would hang a pod. Devices that share a collective must take the same "
        "branch and the same number of loop steps."
    )


def _stored_type(var: Var) -> Value:
    is_stack = var.slots.count > 1
    return ops.tensor([var.slots.count, *var.dims], var.element) if is_stack else var.type


def _takers(node: Node, choices: Value) -> list[Value]:
    """For each branch, whether each of `choices` leads to it."""
    if node.kind == "if":
        return [choices, ops.elementwise("not", choices)]
    numbers = (
        ops.broadcast(ops.constant(i), ops.dims_of(choices)) for i in range(len(node.blocks))
    )
    *flags, _ = (ops.compare(choices, "EQ", number) for number in numbers)
    # The last branch also takes every number that is out of range.
    nobody = ops.zeros(ops.dims_of(choices), ops.integer(1))
    others = functools.reduce(functools.partial(ops.elementwise, "or"), flags, nobody)
    return [*flags, ops.elementwise("not", others)]
