"""Emits single-device StableHLO that computes what a graph computes on all of its devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from pocketpod.compat import callbacks
from pocketpod.compiler import ops
from pocketpod.compiler.locations import source_of
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import batching, contractions, device_loop, plan
from pocketpod.executors.fold.graph import Block, Node, Var
from pocketpod.executors.fold.per_device import PerDeviceValue, load_all, store_all
from pocketpod.executors.fold.transposes import move_axis


@dataclasses.dataclass(frozen=True)
class _ActiveMask:
    """Marks the devices that are in a branch, or still in a loop. At least one device is active.

    Inactive devices may compute too, and their results are dropped. But they are kept from anything
    that could have an effect, fail or run for ever.
    """

    flags: PerDeviceValue
    classes: ReplicaClasses

    def intersect(self, outer: "_ActiveMask | None") -> "_ActiveMask":
        if outer is None:
            return self
        classes = self.classes | outer.classes
        both = ops.elementwise("and", self.flags.store(classes), outer.flags.store(classes))
        return _ActiveMask(PerDeviceValue.load(both, classes), classes)

    def any(self) -> Value:
        return ops.any_of(self.flags.store(self.classes))


class Emitter:
    def __init__(self, devices: int, batch_limit: int, host_callbacks: list[object]) -> None:
        """Keeps `host_callbacks`, to append the callbacks that report errors at run time."""
        self._devices = np.arange(devices)
        self._replicated = ReplicaClasses.replicated(devices)
        self._batch_limit = batch_limit
        self._host_callbacks = host_callbacks
        self._values: dict[Var, PerDeviceValue] = {}

    def block(
        self, block: Block, arguments: Sequence[PerDeviceValue], active: _ActiveMask | None = None
    ) -> list[PerDeviceValue]:
        values = self._values
        values.update(zip(block.arguments, arguments, strict=True))
        active_classes = active.classes if active else self._replicated
        for step in plan.plan(block, active_classes, self._batch_limit):
            if isinstance(step, plan.DeviceLoop):
                for psum in step.sums:
                    self._check_participation(psum, active)
                values.update(device_loop.run(step, values, active.flags if active else None))
            else:
                with step.node.op.location:
                    results = self._node_step(step, active)
                values.update(zip(step.node.results, results, strict=True))
        return [values[var] for var in block.results]

    def _node_step(self, step: plan.NodeStep, active: _ActiveMask | None) -> list[PerDeviceValue]:
        node = step.node
        if step.strategy is plan.Strategy.ONCE:
            results = device_loop.run_once(node, lambda var: self._values[var].at(0))
            return [*map(PerDeviceValue, results)]
        if node.table is not None:
            (var,) = node.results
            table = ops.convert(ops.constant(node.table[var.classes.representatives]), var.element)
            stack = ops.reshape(table, [var.classes.count, *var.dims])
            return [PerDeviceValue.stack(stack, var.classes.class_of)]
        self._check_participation(node, active)
        if step.fused:
            return [contractions.summed(step.fused, self._operands(step.fused), node)]
        operands = self._operands(node)
        if node.exchange is not None:
            return [node.exchange.apply(operands[0], node.operands[0].classes)]
        if step.strategy is plan.Strategy.BATCHED:
            return batching.apply(node, operands, step.classes)
        if node.kind == "while":
            return self._while(node, operands, active)
        return self._branches(node, operands[0], active)

    def _operands(self, node: Node) -> list[PerDeviceValue]:
        return [self._values[var] for var in node.operands]

    def _while(
        self, node: Node, first: Sequence[PerDeviceValue], outer: _ActiveMask | None
    ) -> list[PerDeviceValue]:
        condition, body = node.blocks
        carried, predicate_classes = body.arguments, condition.results[0].classes

        def store(values: Sequence[PerDeviceValue]) -> list[Value]:
            pairs = zip(values, carried, strict=True)
            return [move_axis(x.store(var.classes), 0, var.class_axis) for x, var in pairs]

        def load(state: Sequence[Value]) -> list[PerDeviceValue]:
            pairs = zip(state, carried, strict=True)
            return [
                PerDeviceValue.load(move_axis(array, var.class_axis, 0), var.classes)
                for array, var in pairs
            ]

        def emit_condition(state: Sequence[Value], active: _ActiveMask | None) -> Value:
            (predicate,) = self.block(condition, load(state), active)
            return predicate.store(predicate_classes)

        def emit_body(state: Sequence[Value], active: _ActiveMask | None) -> list[Value]:
            return store(self.block(body, load(state), active))

        def mask_of(predicate: Value) -> _ActiveMask:
            flags = PerDeviceValue.load(predicate, predicate_classes)
            return _ActiveMask(flags, predicate_classes).intersect(outer)

        def emit_masked_body(predicate: Value, *state: Value) -> list[Value]:
            active, flags = mask_of(predicate), PerDeviceValue.load(predicate, predicate_classes)
            after = emit_body(state, active)
            for i, (old, new) in enumerate(zip(body.arguments, body.results, strict=True)):
                if new is not old and not old.is_token:
                    mask = flags.store(old.classes)
                    if old.is_interleaved:
                        mask = ops.broadcast(mask, ops.dims_of(state[i]), [old.class_axis])
                    after[i] = ops.select(mask, after[i], state[i])
            return [ops.elementwise("and", predicate, emit_condition(after, active)), *after]

        state = store(first)
        if predicate_classes.count == 1:
            state = ops.while_loop(
                lambda *s: emit_condition(s, outer), lambda *s: emit_body(s, outer), state
            )
        else:
            state = [emit_condition(state, outer), *state]
            state = ops.while_loop(lambda *s: mask_of(s[0]).any(), emit_masked_body, state)[1:]
        return load(state)

    def _branches(
        self, node: Node, index: PerDeviceValue, outer: _ActiveMask | None
    ) -> list[PerDeviceValue]:
        classes = [var.classes for var in node.results]
        types = [_stored_type(var) for var in node.results]
        index_classes = node.operands[0].classes

        def take(branch: Block, active: _ActiveMask | None) -> Callable[[], list[Value]]:
            return lambda: store_all(self.block(branch, [], active), classes)

        def skip() -> list[Value]:
            blanks = zip(node.results, types, strict=True)
            return [ops.token() if v.is_token else ops.zeros(t.shape, v.element) for v, t in blanks]

        if index_classes.count == 1:
            branches = [take(branch, outer) for branch in node.blocks]
            taken = ops.with_regions(node.kind, types, [index.at(0)], [], branches)
            return load_all(taken, classes)

        results: list[Value] = []
        masks = _branch_masks(node, index.store(index_classes))
        for branch, flags in zip(node.blocks, masks, strict=True):
            mask = PerDeviceValue.load(flags, index_classes)
            active = _ActiveMask(mask, index_classes).intersect(outer)
            taken = ops.with_regions("if", types, [active.any()], [], [take(branch, active), skip])
            results = [
                ops.token([new, old])
                if var.is_token
                else ops.select(mask.store(var.classes), new, old)
                for var, new, old in zip(node.results, taken, results, strict=False)
            ] or taken
        return load_all(results, classes)

    def _check_participation(self, node: Node, active: _ActiveMask | None) -> None:
        """Emits a check that all of a group or none reach a collective. A pod would hang."""
        peers = node.exchange.peers if node.exchange else None
        if active is None or peers is None:
            return
        if np.array_equal(active.classes.class_of[peers], active.classes.class_of):
            return
        absent = ops.compare(active.flags.at(self._devices), "NE", active.flags.at(peers))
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
    is_stack = var.classes.count > 1
    return ops.tensor([var.classes.count, *var.dims], var.element) if is_stack else var.type


def _branch_masks(node: Node, indices: Value) -> list[Value]:
    """Returns a mask for each branch, which says which of `indices` select that branch."""
    if node.kind == "if":
        return [indices, ops.elementwise("not", indices)]
    numbers = (
        ops.broadcast(ops.constant(i), ops.dims_of(indices)) for i in range(len(node.blocks))
    )
    *flags, _ = (ops.compare(indices, "EQ", number) for number in numbers)
    # The last branch also takes every index that is out of range.
    all_false = ops.zeros(ops.dims_of(indices), ops.integer(1))
    others = functools.reduce(functools.partial(ops.elementwise, "or"), flags, all_false)
    return [*flags, ops.elementwise("not", others)]
