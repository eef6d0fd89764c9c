"""Runs a graph of tasks on one device's resources, as early as their order and inputs allow."""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Sequence

from pocketpod.analysis.graph import Op

CORE = "core"


@dataclasses.dataclass(eq=False, slots=True)
class Task:
    """Work that holds some resources for a time. A task that takes no time needs none."""

    seconds: float = 0
    resources: frozenset[str] = frozenset()
    needs: list["Task"] = dataclasses.field(default_factory=list)
    """The tasks that must end before this one starts."""
    streams: dict["Task", int] = dataclasses.field(default_factory=dict)
    """The tasks that only have to start first, each with the number of parts that it hands over."""
    priority: float = 0
    """Of the tasks that want a resource at once, the one with the lowest number gets it."""
    hbm_seconds: float = 0
    """The part of `seconds` for which HBM is busy."""
    prefetchable_seconds: float = 0
    """How much shorter the task is if its weights are in VMEM already."""
    nested: Op | None = None
    """The loop, the conditional or the call that the task stands for. Its time is settled."""


@dataclasses.dataclass(slots=True)
class Span:
    """When a task ran. If it was streamed to, it held its resources from before `start`."""

    acquired: float
    start: float
    end: float
    cause: Task | None
    """The task whose end let this one acquire its resources."""
    waited_for: float = 0
    """How long the core was idle on account of this task."""


def run(tasks: Sequence[Task], prefetch_seconds: float) -> dict[Task, Span]:
    """Returns the span of each task. VMEM holds what HBM delivers in `prefetch_seconds`."""
    return _Simulation(tasks, prefetch_seconds).run()


class _Simulation:
    def __init__(self, tasks: Sequence[Task], prefetch_seconds: float) -> None:
        self._spans: dict[Task, Span] = {}
        self._after_end, self._after_start = (collections.defaultdict(list) for _ in range(2))
        self._missing = {task: len(task.needs) + len(task.streams) for task in tasks}
        for task in tasks:
            for need in task.needs:
                self._after_end[need].append(task)
            for source in task.streams:
                self._after_start[source].append(task)
        self._order = itertools.count()
        self._ready: dict[frozenset[str], list[tuple[float, int, Task]]] = {}
        self._running: list[tuple[float, int, Task]] = []
        self._busy: set[str] = set()
        self._now = self._core_free_at = 0.0
        self._last: Task | None = None
        self._prefetched, self._most_prefetched = 0.0, prefetch_seconds
        for task in tasks:
            if not self._missing[task]:
                self._enqueue(task)

    def run(self) -> dict[Task, Span]:
        while True:
            # All that ends now ends first, so that the most urgent task gets what is free.
            while self._running and self._running[0][0] <= self._now:
                task = heapq.heappop(self._running)[2]
                self._last = task if task.seconds else self._last
                self._busy -= task.resources
                self._release(self._after_end[task])
            free = (
                queue
                for held, queue in self._ready.items()
                if queue and self._busy.isdisjoint(held)
            )
            if queue := min(free, key=lambda queue: queue[0], default=None):
                self._start(heapq.heappop(queue)[2])
            elif self._running:
                self._now = self._running[0][0]
            else:
                self._blame(self._last, self._now)
                return self._spans

    def _release(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._missing[task] -= 1
            if not self._missing[task]:
                self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        priority = task.priority if task.resources else -math.inf
        queue = self._ready.setdefault(task.resources, [])
        heapq.heappush(queue, (priority, next(self._order), task))

    def _start(self, task: Task) -> None:
        seconds = task.seconds
        if CORE in task.resources:
            seconds = self._after_prefetch(task) + self._contention(task)
        end, cause, slowest = self._now + seconds, self._last, None
        for source, parts in task.streams.items():
            if (earliest := self._spans[source].end + seconds / parts) > end:
                end, slowest = earliest, source
        span = self._spans[task] = Span(self._now, end - seconds, end, cause)
        if CORE in task.resources:
            self._blame(cause, self._now)
            self._core_free_at = self._now
            self._blame(slowest, span.start)
            self._core_free_at = end
        self._busy |= task.resources
        heapq.heappush(self._running, (end, next(self._order), task))
        self._release(self._after_start[task])

    def _after_prefetch(self, task: Task) -> float:
        """Returns the task's time. Whenever HBM is idle, it loads the next weights into VMEM."""
        ahead = min(self._prefetched + self._now - self._core_free_at, self._most_prefetched)
        saved = min(ahead, task.prefetchable_seconds)
        self._prefetched = ahead - saved + task.seconds - task.hbm_seconds
        return task.seconds - saved

    def _contention(self, task: Task) -> float:
        """Returns how long the core waits for HBM because the transfers under way use it too.

        A transfer delays the task as far as both keep HBM busy at the same time.
        """
        if not task.hbm_seconds or task.nested or task.resources != {CORE}:
            return 0
        used = sum(
            min(end - self._now, task.seconds) * other.hbm_seconds / other.seconds
            for end, _, other in self._running
            if other.hbm_seconds
        )
        return used * task.hbm_seconds / task.seconds

    def _blame(self, task: Task | None, until: float) -> None:
        """Charges the core's idle time to the chain of tasks that it waited for."""
        while task is not None and until > self._core_free_at:
            span = self._spans[task]
            since = max(min(span.acquired, until), self._core_free_at)
            span.waited_for += until - since
            task, until = span.cause, since
