"""All that is known of a program, and how its parts come together."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pocketpod.analysis import findings
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.findings import Finding, hbm, traffic
from pocketpod.analysis.memory.usage import Memory
from pocketpod.analysis.scopes import Scope
from pocketpod.analysis.timing import collectives, work
from pocketpod.analysis.timing.collectives import Collective
from pocketpod.analysis.timing.network import Route


class Range(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Summary:
    """One call of a program, on one of its devices. Every time is an estimate."""

    name: str
    pod: str
    """Such as "2 slices of v5e:4x4"."""
    devices: int
    memory: Memory
    flops: int
    hbm_traffic_bytes: int
    seconds: Mapping[str, float]
    """What "compute", "memory" and "network" would each take alone, at their peak rates."""
    collectives: tuple[Collective, ...]
    unknown_loops: tuple[str, ...]
    """The source lines of loops whose length depends on data. Each counts as one trip."""
    findings: tuple[Finding, ...]
    _routes: Mapping[Route, int] = dataclasses.field(compare=False)

    @property
    def fits(self) -> bool:
        """Whether the program has room on devices that hold nothing but its arguments."""
        return self.memory.limit_bytes is None or self.memory.total_bytes <= self.memory.limit_bytes

    @property
    def step_seconds(self) -> Range:
        """From all of `seconds` overlapping, to none."""
        return Range(max(self.seconds.values()), sum(self.seconds.values()))

    @property
    def bound(self) -> str:
        """Which of `seconds` is the longest."""
        return max(self.seconds, key=self.seconds.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as for JSON."""
        data: dict[str, Any] = _to_plain_data(self)
        data["memory"]["total_bytes"] = self.memory.total_bytes
        return data | {"fits": self.fits, "step_seconds": [*self.step_seconds], "bound": self.bound}


def routes_of(summary: Summary) -> Mapping[Route, int]:
    """The payload that one call sends along each."""
    return summary._routes


def analyze(context: AnalysisContext) -> Summary:
    entry, pod, found = context.entry, context.pod, collectives.find(context)
    waits: dict[Scope, float] = collections.defaultdict(float)
    routes: collections.Counter[Route] = collections.Counter()
    for each in found:
        waits[each.scope] += each.collective.seconds
        routes[each.route] += each.passes * each.collective.total_bytes
    rates, devices_per_chip = pod.chip.rates, pod.chip.devices_per_chip
    hbm_traffic = int(entry.total(work.hbm_bytes))
    loops = (loop for scope in entry.walk() for loop in scope.unknown_loops)
    return Summary(
        name=context.estimate.name,
        pod=pod.title,
        devices=len(context.device_ids),
        memory=context.memory,
        flops=int(entry.total(work.flops)),
        hbm_traffic_bytes=hbm_traffic,
        seconds={
            "compute": entry.total(work.bfloat16_flops) * devices_per_chip / rates.bfloat16_flops,
            "memory": hbm_traffic * devices_per_chip / rates.hbm_bytes,
            "network": entry.total(waits.__getitem__),
        },
        collectives=tuple(each.collective for each in found),
        unknown_loops=tuple(dict.fromkeys(context.line_of_op(op) or context.line for op in loops)),
        findings=findings.ordered(
            [*hbm.find(context), *traffic.find(context, found), *_group_warnings(context)]
        ),
        _routes=routes,
    )


def _group_warnings(context: AnalysisContext) -> Iterator[Finding]:
    for warning in context.estimate.group_warnings:
        source = f"{warning.file}:{warning.line}" if warning.line else context.line
        yield Finding("sharding-group", warning.message, source, subject=warning.message)


def _to_plain_data(value: Any) -> Any:
    """A group's devices are left out: there may be thousands, for each of many collectives."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {
            n: _to_plain_data(getattr(value, n)) for n in names if n not in ("group", "_routes")
        }
    if isinstance(value, tuple):
        return [*map(_to_plain_data, value)]
    return dict(value) if isinstance(value, Mapping) else value
