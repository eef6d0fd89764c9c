"""Turns a block's fused steps into tasks for the core, the links and the host."""

import collections
import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import TypeGuard

from pocketpod.analysis import fusion
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.fusion import Step
from pocketpod.analysis.graph import Op, Value
from pocketpod.analysis.memory import usage
from pocketpod.analysis.scopes import Scope
from pocketpod.analysis.timing import (
    collectives,
    copies,
    kernels,
    offload,
    ops,
    overlap,
    traffic,
    workload,
)
from pocketpod.analysis.timing.collectives import Collective, CollectiveSite
from pocketpod.analysis.timing.cost import Cost, Unpriced
from pocketpod.analysis.timing.simulation import CORE, Task
from pocketpod.analysis.timing.timeline import Event

_ON_CORE = frozenset((CORE,))
_RESULT_BYTES = 2
"""The least size of an element of a product's result."""


@dataclasses.dataclass(eq=False, slots=True)
class Work(Task):
    """A task, with what the timeline says of it."""

    event: Event | None = None
    """The task's event, whose times are not set yet. A nested block has none."""
    fused: workload.Workload | None = None
    """What the task asks of the core, if it is a fusion."""
    peak_seconds: float = 0
    unpriced: Unpriced | None = None
    all_reduces: int = 0
    """The most all-reduces on any path that ends with this task."""
    is_derived: bool = False
    """Whether it only prepares what no iteration of a loop changes, as a gather of weights does."""
    is_awaited: bool = False
    """Whether it is in a loop, in which this iteration or a later one computes with its result."""
    can_change_iteration: bool = False
    """Whether the compiler may move it into a loop's previous or next iteration."""

    @property
    def is_computation(self) -> bool:
        is_product = self.event is not None and self.event.category in ("products", "kernels")
        return is_product or self.nested is not None


class Builder:
    """Builds the tasks of any of one program's blocks."""

    def __init__(self, context: AnalysisContext, found: Sequence[CollectiveSite]) -> None:
        self._context, self._rates, self._flags = context, context.rates, context.estimate.flags
        self._workloads: dict[Step, workload.Workload] = {}
        self._sites = collections.defaultdict(list)
        for site in found:
            self._sites[site.op].append(site)
        parameters = usage.on_host(context.estimate.view.parameters)
        self._on_host = offload.on_host(context.entry.block, parameters)
        donated = {*context.estimate.view.donations.values(), *parameters}
        self._read_only = {
            value for i, value in enumerate(context.entry.block.parameters) if i not in donated
        }

    def tasks(self, scope: Scope) -> list[Work]:
        """Returns the block's tasks in topological order. Those for nested blocks have no time."""
        block, is_body = scope.block, scope.is_loop_body
        steady = {
            value
            for i, value in enumerate(block.parameters)
            if not is_body or block.is_invariant(i) or not value.shape.dims
        }
        producers: dict[Value, Work] = {}
        streamed: dict[Task, Collective] = {}
        combined: set[object] = set()
        tasks: list[Work] = []
        steps, copied = fusion.steps(block), self._copies_in(scope)
        self._workloads = workload.of_block(block, steps, self._context.estimate.recomputed)
        for step in steps:
            if step.op.kind == "opt-barrier":
                steady.update(
                    n for o, n in zip(step.inputs, step.op.results, strict=False) if o in steady
                )
            chain = [*self._chain(step, steady, copied.before.get(step.op, ()))] or [Work()]
            first = chain[0]
            first.needs += {producers[value]: None for value in step.inputs if value in producers}
            self._join_product(step, first, streamed)
            self._combine(step, chain, combined)
            is_derived = all(
                v in steady or (v in producers and producers[v].is_derived) for v in step.inputs
            )
            for previous, task in zip([None, *chain], chain, strict=False):
                task.needs += [previous] if previous else []
                task.is_derived = is_derived and not task.is_computation
                task.is_awaited = is_body and not scope.awaited.isdisjoint(step.op.results)
            producers.update(dict.fromkeys(step.op.results, chain[-1]))
            tasks += chain
        for value, task in self._copies_of_results(scope, copied.results):
            task.needs += [producers[value]] if value in producers else []
            tasks.append(task)
        return tasks

    def _chain(self, step: Step, steady: set[Value], kept: Sequence[Value]) -> Iterator[Work]:
        """Yields the tasks of a step, each of which needs the one before."""
        op = step.op
        for value in kept:
            reason = (
                "an argument that is not donated"
                if value in self._read_only
                else "a value that is still needed"
            )
            yield from self._copy_in_hbm(value, op, f"copy of {reason}")
        if op.blocks:
            yield Work(nested=op)
        elif op.kind in collectives.KINDS:
            for site in self._sites[op]:
                yield from self._collective(site)
        elif op.kind == "to-device":
            if op.operands[0] in self._on_host:
                yield self._copy(op.results[0], "host:in")
        elif op.kind == "to-host":
            if any(each.kind not in offload.MOVES for each in step.fused[1:]):
                yield from self._on_core(step, steady)
            if op.operands[0] not in self._on_host:
                yield self._copy(op.results[0], "host:out")
        elif self._on_host.isdisjoint(op.results):
            yield from self._on_core(step, steady)

    def _copies_in(self, scope: Scope) -> copies.Copies:
        block = scope.block
        if scope is self._context.entry:
            return copies.find(block, self._read_only, self._context.estimate.view.donations)
        if not scope.is_loop_body:
            return copies.find(block, (), None)
        state = {i: i for i in range(len(block.parameters))}
        return copies.find(block, (), state)

    def _copy_in_hbm(self, value: Value, at: Op, reason: str) -> Iterator[Work]:
        """Yields the task that makes another buffer with the value, unless that takes no time."""
        if value in self._on_host or (value.op and traffic.is_uninitialized(value.op)):
            return
        # A broadcast is computed once more, and not read.
        passes = 1 if value.op and value.op.kind == "broadcast" else 2
        if size := passes * value.shape.bytes_on_chip:
            seconds, event = self._hbm_seconds(size), self._event(at, "hbm", "memory-bound", size)
            event = dataclasses.replace(event, name=f"{event.name} ({reason})", opcode="copy")
            yield Work(seconds, _ON_CORE, hbm_seconds=seconds, event=event)

    def _on_core(self, step: Step, steady: set[Value]) -> Iterator[Work]:
        cost, rates = self._cost(step), self._rates
        if not (cost.seconds or cost.unpriced):
            return
        main = next((op for op in step.fused if op.kind in fusion.DOTS), step.op)
        event = self._event(main, cost.resource, cost.category, cost.hbm_bytes, cost.flops)
        source = event.source or self._context.line
        task = Work(
            cost.seconds,
            _ON_CORE,
            hbm_seconds=min(self._hbm_seconds(cost.hbm_bytes), cost.seconds),
            event=event,
            fused=self._workloads.get(step),
            peak_seconds=cost.peak_seconds,
            unpriced=Unpriced(cost.unpriced, source, cost.is_assumption) if cost.unpriced else None,
        )
        if step in self._workloads and not steady.isdisjoint(step.inputs):
            fetched = ops.cost(self._workloads[step], rates, prefetched=steady)
            task.prefetchable_seconds = max(cost.seconds - fetched.seconds, 0)
        yield task
        if step.op.instruction.name in self._context.estimate.recomputed:
            again = dataclasses.replace(event, name=f"{event.name} (recomputed to fit)")
            yield dataclasses.replace(task, needs=[], streams={}, event=again)

    def _cost(self, step: Step) -> Cost:
        if step.op.kind == "kernel":
            return kernels.cost(step.op, self._context, self._rates)
        own = self._workloads.get(step)
        return ops.cost(own, self._rates) if own else Cost(0, "vpu", "memory-bound")

    def _collective(self, site: CollectiveSite) -> Iterator[Work]:
        collective, route, rates = site.collective, site.route, self._rates
        arguments = collective.bytes, site.passes, rates

        def task(seconds: float, resource: str, held: set[str]) -> Work:
            event = self._event(site.op, resource, "communication", collective.bytes)
            return Work(
                seconds,
                frozenset(held),
                event=dataclasses.replace(event, source=collective.source, opcode=collective.kind),
                can_change_iteration=CORE not in held and overlap.is_pipelined(site, self._flags),
            )

        # A small collective shares the links with the large ones, and does not queue behind them.
        is_large = route.link_seconds(collective.bytes, rates) > rates.collective_seconds
        resource, links = (f"ici:{route.axes}", {*route.axes}) if is_large else ("ici", {"ici"})
        is_beside_core = overlap.is_asynchronous(
            collective.kind, self._context.pod.chip, self._flags
        ) or (collective.crosses_slices and not route.axes)
        chain = [
            task(
                route.seconds_within(*arguments),
                resource,
                links | (set() if is_beside_core else {CORE}),
            )
        ]
        # Each pass reads the payload to send it, and writes what arrives.
        through_hbm = self._hbm_seconds(2 * site.passes * collective.bytes)
        chain[0].hbm_seconds = min(through_hbm, chain[0].seconds)
        if across := route.seconds_across(*arguments):
            chain.insert(0 if collective.kind == "all-gather" else 1, task(across, "dcn", {"dcn"}))
        yield from chain

    def _join_product(self, step: Step, task: Work, streamed: dict[Task, Collective]) -> None:
        """Makes a collective matmul of a gather and its product, or of a product and its sum."""
        site = next(iter(self._sites.get(step.op, ())), None)
        if site and overlap.can_join_a_product(site, self._flags):
            product = next(filter(_is_product, task.needs), None)
            if site.collective.kind == "all-gather":
                streamed[task] = site.collective
            elif product and self._split(product, site.collective):
                task.streams = {product: site.collective.group_size}
                task.resources -= _ON_CORE
        elif _is_product(task) and (gathers := [n for n in task.needs if n in streamed]):
            gather = streamed.pop(gathers[0])
            if self._split(task, gather):
                task.streams = {gathers[0]: gather.group_size}
        task.needs = [need for need in task.needs if need not in task.streams]

    def _split(self, task: Work, collective: Collective) -> bool:
        """Makes a product run shard by shard, unless that costs more than the wait that it saves.

        Each part reads the operand that is not split, or else adds to the whole result. The view
        does not say which, so the cheaper counts.
        """
        if not (whole := task.fused) or not (product := whole.product):
            return False
        if collective.kind == "all-gather":
            other = max(whole.operand_bytes, key=lambda size: abs(size - collective.bytes))
            unsplit = min(other, 2 * _RESULT_BYTES * product.batch * product.m * product.n)
        else:
            unsplit = min(whole.operand_bytes)
        size = traffic.revisited(collective.group_size, unsplit, self._rates)
        parts = dataclasses.replace(whole, revisited_bytes=max(size, whole.revisited_bytes))
        seconds = ops.cost(parts, self._rates).seconds
        if seconds > task.seconds + collective.seconds and not overlap.forces_joins(self._flags):
            return False
        task.fused, task.seconds = parts, seconds
        return True

    def _combine(self, step: Step, chain: list[Work], combined: set[object]) -> None:
        """Lets small all-reduces that do not depend on each other start as one, as XLA does."""
        needs = (*chain[0].needs, *chain[0].streams)
        depth = max((need.all_reduces for need in needs if isinstance(need, Work)), default=0)
        sites = self._sites.get(step.op, [])
        chain[-1].all_reduces = depth + (step.op.kind == "all-reduce")
        is_small = "ici" in chain[0].resources
        if is_small and [each.collective.kind for each in sites] == ["all-reduce"]:
            collective, route = sites[0].collective, sites[0].route
            if (key := (route, collective.dtype, depth)) in combined:
                chain[0].seconds = 2 * route.link_seconds(collective.bytes, self._rates)
                chain[0].hbm_seconds = min(chain[0].hbm_seconds, chain[0].seconds)
                for across in chain[1:]:
                    across.seconds = 2 * route.dcn_seconds(collective.bytes, self._rates)
            combined.add(key)

    def _copies_of_results(
        self, scope: Scope, moved: Container[int]
    ) -> Iterator[tuple[Value, Work]]:
        """Yields the copies into the results' own buffers, or into their kind of memory."""
        is_entry = scope is self._context.entry
        on_host = usage.on_host(self._context.estimate.view.results) if is_entry else set()
        for i, value in enumerate(scope.block.results):
            if is_entry and (i in on_host) != (value in self._on_host):
                yield value, self._copy(value, "host:out" if i in on_host else "host:in")
            elif i in moved:
                at = value.op or scope.loop or Op("copy", value.instruction, [])
                for task in self._copy_in_hbm(value, at, "copy into a result"):
                    yield value, task

    def _copy(self, value: Value, resource: str) -> Work:
        size, op = value.shape.bytes, value.op or Op("copy", value.instruction, [])
        event = self._event(op, resource, "host copies", size)
        return Work(
            offload.copy_seconds(size, self._rates),
            frozenset((resource,)),
            hbm_seconds=self._hbm_seconds(size),
            event=dataclasses.replace(event, opcode="copy"),
            can_change_iteration=True,
        )

    def _hbm_seconds(self, size: float) -> float:
        return size / self._rates.achieved_hbm_bandwidth

    def _event(self, op: Op, resource: str, category: str, size: int, flops: int = 0) -> Event:
        instruction = op.instruction
        name, source = instruction.metadata.op_name or op.kind, self._context.line_of_op(op)
        return Event(
            name, source, resource, 0, 0, category, 0, op.kind, flops, size, instruction.name
        )


def _is_product(task: Task) -> TypeGuard[Work]:
    return isinstance(task, Work) and task.event is not None and task.event.category == "products"
