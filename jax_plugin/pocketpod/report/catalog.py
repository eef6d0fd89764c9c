"""Keeps the programs that a run has compiled, each with its analysis."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pocketpod.analysis import summary
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.findings import Finding
from pocketpod.analysis.timing.network import Array
from pocketpod.report.document import Document
from pocketpod.topology import Topology

_MAX_SEPARATE_COLLECTIVES = 100
_SUMMED_KEYS = ("count", "total_exposed_seconds")


@dataclasses.dataclass(frozen=True)
class Analyzed:
    """What the report needs to know of a program. It is plain data, which hosts can share."""

    data: Document
    findings: Sequence[Finding]
    payloads: Sequence[tuple[Array, int]]
    """For each route: its load on the links, and the bytes that one call sends along it."""
    dcn_bytes: float


@dataclasses.dataclass(frozen=True)
class _Entry(Analyzed):
    pod: Topology


def analyze(context: AnalysisContext, *, is_user_code: bool) -> Analyzed:
    analysis = summary.analyze(context)
    if not is_user_code:  # A user cannot donate to an eager op such as `x + 1`.
        kept = tuple(each for each in analysis.findings if each.code != "not-donated")
        analysis = dataclasses.replace(analysis, findings=kept)
    routes = summary.routes_of(analysis).items()
    data: Document = analysis.to_dict() | {"source": context.line}
    if len(data["collectives"]) > _MAX_SEPARATE_COLLECTIVES:
        data["collectives"] = _merge_equal(data["collectives"])
    return Analyzed(
        data,
        analysis.findings,
        [(route.loads, sent) for route, sent in routes],
        sum(route.dcn_bytes * sent for route, sent in routes),
    )


def _merge_equal(collectives: Sequence[Document]) -> list[Document]:
    """Adds up the collectives that differ only in how often they run, as unrolled layers' do."""
    merged: dict[str, Document] = {}
    for each in collectives:
        zeroed = each | dict.fromkeys(_SUMMED_KEYS, 0)
        total = merged.setdefault(repr(zeroed), zeroed)
        for key in _SUMMED_KEYS:
            total[key] += each[key]
    return [*merged.values()]


class Catalog:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._numbers: dict[str, int] = {}
        # Programs use the same few routes, whose loads are large in a large pod, so one copy is
        # kept.
        self._loads: dict[object, Array] = {}

    def number_of(self, key: str) -> int | None:
        return self._numbers.get(key)

    def add(self, key: str, program: Analyzed, pod: Topology) -> int:
        data = program.data | {"id": key}
        payloads = [(self._intern(loads), sent) for loads, sent in program.payloads]
        self._entries.append(_Entry(data, program.findings, payloads, program.dcn_bytes, pod))
        return self._numbers.setdefault(key, len(self._entries) - 1)

    def findings(self) -> list[Finding]:
        return [finding for entry in self._entries for finding in entry.findings]

    def findings_of(self, number: int) -> Sequence[Finding]:
        return self._entries[number].findings

    def program(self, number: int, calls: Sequence[int]) -> Document | None:
        if not 0 <= number < len(self._entries):
            return None
        return self._entries[number].data | {"calls": calls[number] if number < len(calls) else 0}

    def programs(self, calls: Sequence[int]) -> list[Document]:
        return [entry.data | {"calls": count} for entry, count in self._with_call_counts(calls)]

    def links(self, calls: Sequence[int], pod: Topology) -> Document:
        """Returns the bytes that all calls have put on each link of `pod`.

        If no call has sent anything, it describes one call of the program with the most network
        time.
        """
        senders = [
            (entry, count) for entry, count in self._with_call_counts(calls) if entry.payloads
        ]
        made = [
            (entry, count) for entry, count in senders if count and entry.pod.title == pod.title
        ]
        if made or not senders:
            return _links(made, pod) | {"program": None}
        entry = max((e for e, _ in senders), key=lambda each: each.data["seconds"]["network"])
        return _links([(entry, 1)], entry.pod) | {"program": entry.data["name"]}

    def _with_call_counts(self, calls: Sequence[int]) -> list[tuple[_Entry, int]]:
        return [(each, calls[i] if i < len(calls) else 0) for i, each in enumerate(self._entries)]

    def _intern(self, loads: Array) -> Array:
        return self._loads.setdefault((loads.shape, loads.tobytes()), loads)


def _links(calls: Sequence[tuple[_Entry, int]], pod: Topology) -> dict[str, Any]:
    total = np.zeros((3, *pod.shape[::-1]))
    for entry, count in calls:
        for loads, sent in entry.payloads:
            total += loads * np.float64(sent * count)
    return {
        "pod": pod.title,
        "shape": [*pod.shape],
        "wrap": [*pod.wrap],
        "bytes": [round(each) for each in total.ravel().tolist()],
        "between_slices_bytes": round(sum(entry.dcn_bytes * count for entry, count in calls)),
    }
