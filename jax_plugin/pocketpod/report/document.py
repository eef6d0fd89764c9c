"""Builds and merges the data of `report.json`, which docs/formats.md describes. It needs no JAX."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pocketpod import config, topology, version
from pocketpod.analysis import findings
from pocketpod.analysis.findings import Finding
from pocketpod.report import real_time

VERSION = 1
Document = dict[str, Any]
"""JSON data: a report, one host's part of it, or an object inside either."""

_OUTCOMES = ("finished", "unfinished", "failed")
_Total = Callable[[Iterable[int]], int]


def empty(settings: config.Settings, command: Sequence[str]) -> Document:
    """Returns the report of a run that has done nothing yet."""
    pod = topology.describe(settings.topology, settings.slices)
    return {
        "version": VERSION,
        "pocketpod": version.release(),
        "command": [*command],
        "topology": pod.name,
        "is_default_topology": settings.is_default_topology,
        "slices": pod.slices,
        "devices": len(pod.sites),
        "mode": settings.mode,
        "processes": 1,
        "reported_by": [0],
        "outcome": "unfinished",
        "error": None,
        "out_of_memory": None,
        "chip_hbm_bytes": pod.hbm_bytes_per_device,
        "hbm_limit_bytes": settings.limit_on(pod),
        "peak_hbm_bytes": 0,
        "hbm": {"bytes": [], "calls_per_sample": 1},
        "links": None,
        "programs": [],
        "real_time": None,
        "left_out": [],
        "findings": [],
    }


def listed(found: Iterable[Finding]) -> list[Document]:
    return [dataclasses.asdict(each) for each in findings.ordered(found)]


def merge(parts: Sequence[Document]) -> Document:
    """Merges the hosts' parts. Hosts run most programs together, so figures are maxima."""
    hosts = sorted({host for part in parts for host in part["reported_by"]})
    processes = max(part["processes"] for part in parts)
    outcomes = [part["outcome"] for part in parts] + ["unfinished"] * (processes - len(hosts))
    return (
        parts[0]
        | _combined(parts, max)
        | {
            "processes": processes,
            "reported_by": hosts,
            "outcome": max(outcomes, key=_OUTCOMES.index),
            "peak_hbm_bytes": max(part["peak_hbm_bytes"] for part in parts),
            "hbm": _merge_hbm([part["hbm"] for part in parts], _by_column),
        }
    )


def concatenate(reports: Sequence[Document]) -> Document:
    """Joins the reports of processes that each had a pod of their own, so their calls add up.

    The pod and the peak are those of the process that came closest to its limit.
    """

    def fullness(report: Document) -> tuple[bool, float]:
        room = report["hbm_limit_bytes"] or report["chip_hbm_bytes"]
        return bool(report["out_of_memory"]), report["peak_hbm_bytes"] / room

    fullest = max(reports, key=fullness)
    alike = [r["hbm"] for r in reports if r["hbm_limit_bytes"] == fullest["hbm_limit_bytes"]]
    return (
        fullest
        | _combined(reports, sum)
        | {
            "outcome": max((each["outcome"] for each in reports), key=_OUTCOMES.index),
            "out_of_memory": fullest["out_of_memory"],
            "hbm": _merge_hbm(alike, lambda curves: [*itertools.chain(*curves)]),
        }
    )


def _combined(parts: Sequence[Document], total: _Total) -> Document:
    """Returns what hosts and separate processes combine alike, with `total` for the counts."""
    programs: dict[str, Document] = {}
    for program in itertools.chain.from_iterable(part["programs"] for part in parts):
        known = programs.setdefault(program["id"], program | {"calls": 0})
        known["calls"] = total((known["calls"], program["calls"]))
    return {
        "error": next(filter(None, (part["error"] for part in parts)), None),
        "out_of_memory": next(filter(None, (part["out_of_memory"] for part in parts)), None),
        "links": _merge_links([part["links"] for part in parts if part["links"]], total),
        "programs": [*programs.values()],
        "real_time": real_time.merge(part.get("real_time") for part in parts),
        "left_out": sorted({name for part in parts for name in part["left_out"]}),
        "findings": listed(Finding(**each) for part in parts for each in part["findings"]),
    }


def _merge_hbm(
    curves: Sequence[Document], combine: Callable[[Iterable[list[int]]], list[int]]
) -> Document:
    calls = max(curve["calls_per_sample"] for curve in curves)

    def coarsened(curve: Document) -> list[int]:
        samples, step = curve["bytes"], calls // curve["calls_per_sample"]
        return [max(samples[i : i + step]) for i in range(0, len(samples), step)]

    return {"bytes": combine(map(coarsened, curves)), "calls_per_sample": calls}


def _merge_links(parts: Sequence[Document], total: _Total) -> Document | None:
    if not parts:
        return None
    first = min(parts, key=lambda part: (not any(part["bytes"]), part["program"] is not None))
    alike = [p for p in parts if (p["pod"], p["program"]) == (first["pod"], first["program"])]
    if first["program"] is not None:  # Each part describes one call of that program.
        total = max
    return first | {
        "bytes": _by_column((part["bytes"] for part in alike), total),
        "between_slices_bytes": total(part["between_slices_bytes"] for part in alike),
    }


def _by_column(rows: Iterable[Sequence[int]], total: _Total = max) -> list[int]:
    return [*map(total, itertools.zip_longest(*rows, fillvalue=0))]
