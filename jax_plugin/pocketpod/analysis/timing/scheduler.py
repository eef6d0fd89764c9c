"""Lays a program's steps out on a timeline, as a TPU's latency-hiding scheduler would."""

import collections
import dataclasses
from collections.abc import Sequence

from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.graph import Block, Op
from pocketpod.analysis.scopes import Scope
from pocketpod.analysis.timing import simulation, tasks
from pocketpod.analysis.timing.collectives import CollectiveSite
from pocketpod.analysis.timing.cost import Unpriced
from pocketpod.analysis.timing.simulation import CORE, Task
from pocketpod.analysis.timing.tasks import Work
from pocketpod.analysis.timing.timeline import Event, Loop, Schedule

# The compiler keeps about this share of VMEM for the weights that it loads ahead of their use.
_PREFETCH_FRACTION = 0.5
# Branches that differ by less than this are not worth a word.
_NOTABLE_SECONDS = 1e-6


@dataclasses.dataclass(frozen=True)
class Timing:
    """The schedule of one run of a block, and what its steps add up to."""

    schedule: Schedule
    peak_seconds: float
    """The time of the arithmetic at the chip's peak rates."""
    resources: frozenset[str]
    unpriced: Sequence[Unpriced]


def schedule(context: AnalysisContext, found: Sequence[CollectiveSite]) -> Timing:
    """Returns the timing of one call of the program."""
    scheduler = _Scheduler(context, found)
    launch = Event(context.estimate.name, context.line, "launch", 0, 0, "launch", 0, "launch")
    first, rest = (
        Work(context.rates.launch_seconds, frozenset((CORE,)), event=launch),
        scheduler.tasks(context.entry),
    )
    for task in rest:
        task.needs = task.needs or [first]
    timing = scheduler.run([first, *rest])
    if (missing := context.rates.shortest_call_seconds - timing.schedule.seconds) > 0:
        first.seconds += missing
        return scheduler.run([first, *rest])
    return timing


class _Scheduler:
    def __init__(self, context: AnalysisContext, found: Sequence[CollectiveSite]) -> None:
        self._context, self._builder = context, tasks.Builder(context, found)
        chip = context.pod.chip
        prefetched_bytes = _PREFETCH_FRACTION * chip.vmem_bytes * chip.cores_per_device
        self._prefetch_seconds = prefetched_bytes / context.rates.hbm_bandwidth
        self._nested: dict[Op, list[tuple[int, Timing]]] = {}
        self._called: dict[Block, Timing] = {}

    def tasks(self, scope: Scope) -> list[Work]:
        built = self._builder.tasks(scope)
        for task in built:
            if op := task.nested:
                runs = self._nested[op] = [run for run in self._runs(op, scope) if run[0]]
                task.seconds = sum(count * each.schedule.seconds for count, each in runs)
                task.peak_seconds = sum(count * each.peak_seconds for count, each in runs)
                task.resources = frozenset().union(*(each.resources for _, each in runs))
                task.hbm_seconds = task.seconds
        return built

    def _runs(self, op: Op, outer: Scope) -> list[tuple[int, Timing]]:
        """Returns the schedules that one execution of a nesting op runs, with their counts."""
        if op.kind == "call":
            if op.blocks[0] not in self._called:
                self._called[op.blocks[0]] = self.run(self.tasks(outer.inner[op][0]))
            return [(1, self._called[op.blocks[0]])]
        if op.kind == "conditional":
            branches = [self.run(self.tasks(scope)) for scope in outer.inner[op]]
            shortest = min(each.schedule.seconds for each in branches)
            longest = max(branches, key=lambda each: each.schedule.seconds)
            if longest.schedule.seconds - shortest > _NOTABLE_SECONDS:
                source = self._context.line_of_op(op) or self._context.line
                guess = Unpriced("a conditional, priced as its longest branch", source, True)
                longest = dataclasses.replace(longest, unpriced=[guess, *longest.unpriced])
            return [(1, longest)]
        body, condition = outer.inner[op]
        tests = [(condition.count // outer.count, self.run(self.tasks(condition)))]
        if not (trips := body.count // outer.count):
            return tests
        work = self.tasks(body)
        plain = self.run(work)
        if trips > 1 and _pipeline(work):
            steady = self.run(work)
            if steady.schedule.seconds < plain.schedule.seconds:
                return [(1, plain), (trips - 1, steady), *tests]
        return [(trips, plain), *tests]

    def run(self, work: Sequence[Work]) -> Timing:
        _prioritize(work)
        spans = simulation.run(work, self._prefetch_seconds)
        events, loops, unpriced = [], [], []
        for task in work:
            span = spans[task]
            unpriced += [task.unpriced] if task.unpriced else []
            if task.event and task.seconds:
                seconds = span.end - span.start
                exposed = seconds if CORE in task.resources else span.waited_for
                events.append(
                    dataclasses.replace(
                        task.event, start=span.start, seconds=seconds, exposed_seconds=exposed
                    )
                )
            elif op := task.nested:
                name, source = (
                    op.instruction.metadata.op_name or op.kind,
                    self._context.line_of_op(op),
                )
                start = span.start
                for count, inner in self._nested[op]:
                    unpriced += inner.unpriced
                    if inner.schedule.seconds:
                        loops.append(Loop(name, source, start, count, inner.schedule))
                    start += count * inner.schedule.seconds
        events.sort(key=lambda each: each.start)
        loops.sort(key=lambda each: each.start)
        end = max((span.end for span in spans.values()), default=0)
        held = frozenset().union(*(task.resources for task in work))
        return Timing(
            Schedule(end, tuple(events), tuple(loops)),
            sum(task.peak_seconds for task in work),
            held | {CORE} if end else frozenset(),
            [*dict.fromkeys(unpriced)],
        )


def _users(work: Sequence[Work]) -> dict[Task, list[Work]]:
    users = collections.defaultdict(list)
    for task in work:
        for need in (*task.needs, *task.streams):
            users[need].append(task)
    return users


def _prioritize(work: Sequence[Work]) -> None:
    """Orders the tasks as the program does: by their depth, and weights by their first use."""
    users = _users(work)
    for task in work:
        before = (*task.needs, *task.streams)
        task.priority = 1 + max((need.priority for need in before), default=0)
    last = max((task.priority for task in work), default=0) + 1
    urgent = set[Work]()
    for task in reversed(work):
        # What starts a transfer goes first, and the rest then hides it.
        feeds = any(
            (user.resources - {CORE} and not user.nested) or user in urgent for user in users[task]
        )
        if task.is_derived:
            task.priority = min((user.priority for user in users[task]), default=last) - 0.25
            urgent.update([task] if feeds and task.resources <= {CORE} else [])
        elif feeds:
            task.priority -= 0.5
    for task in urgent:
        task.priority -= last


def _pipeline(body: Sequence[Work]) -> bool:
    """Rewires a loop's body for its steady state. Returns whether anything has changed.

    An iteration then fetches the weights of the next, and sends off the results of the last.
    """
    users, moved = _users(body), [task for task in body if task.can_change_iteration]
    early = {task for task in moved if task.is_derived and task.is_awaited}
    late = {task for task in moved if not task.is_awaited}
    for user in {user for task in early for user in users[task] if user not in early}:
        user.needs = [need for need in user.needs if need not in early]
        user.streams = {source: n for source, n in user.streams.items() if source not in early}
    for task in late:
        task.needs, task.streams = [need for need in task.needs if need in late], {}
    return bool(early or late)
