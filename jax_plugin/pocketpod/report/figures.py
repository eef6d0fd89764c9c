"""Derives the verdicts and figures that both the terminal and the HTML page show."""

import dataclasses
from collections.abc import Iterable

from pocketpod import topology
from pocketpod._native import format_bytes
from pocketpod.analysis.text import counted
from pocketpod.report import times
from pocketpod.report.document import Document


@dataclasses.dataclass(frozen=True)
class Verdict:
    level: str
    """The level is "good", "doubtful" or "bad"."""
    headline: str
    detail: str


@dataclasses.dataclass
class Line:
    """The collectives of one kind, over the same axes, that one source line causes."""

    source: str
    kind: str
    axes: tuple[str, ...]
    group_size: int
    crosses_slices: bool
    count: int = 0
    bytes: int = 0
    seconds: float = 0
    exposed_seconds: float = 0
    is_count_known: bool = True

    @property
    def exposed_share(self) -> float:
        return min(self.exposed_seconds / self.seconds, 1) if self.seconds else 0

    @property
    def group(self) -> str:
        axes = f" ({', '.join(self.axes)})" if self.axes else ""
        return f"{self.group_size:,}{axes}{', across slices' * self.crosses_slices}"


def pod_of(report: Document) -> str:
    return topology.title_of(report["topology"], report["slices"])


def verdict_on_run(report: Document) -> Verdict:
    pod, peak, limit = pod_of(report), report["peak_hbm_bytes"], report["hbm_limit_bytes"]
    room = limit or report["chip_hbm_bytes"]
    detail = f"Peak HBM {_share(peak, room)} on a device{'' if limit else ', with the limit off'}."
    too_big = [each for each in report["programs"] if not each["fits"]]
    if report["out_of_memory"]:
        return _verdict_after_refusal(report, too_big, detail if peak else "")
    if report["outcome"] == "failed":
        return Verdict("bad", f"Failed on {pod}", detail)
    if too_big:
        return dataclasses.replace(verdict_on_program(too_big[0]), level="bad")
    if peak > room:
        return Verdict("bad", f"Would not fit on {pod}", detail)
    if report["outcome"] == "unfinished":
        return Verdict(
            "doubtful", f"Unfinished on {pod}", f"{detail} It is running, or was killed."
        )
    if not peak and report["programs"]:  # The programs were compiled, but never run.
        largest = max(report["programs"], key=lambda each: each["memory"]["total_bytes"])
        verdict = verdict_on_program(largest)
    else:
        verdict = Verdict("good", f"Fits on {pod}", detail)
    found = counted(len(report["findings"]), "finding")
    if report["findings"]:
        return Verdict("doubtful", f"{verdict.headline}, with {found}", verdict.detail)
    return verdict


def _verdict_after_refusal(report: Document, too_big: list[Document], peak: str) -> Verdict:
    """`peak` is the sentence about the peak, or is empty if no device ever held anything."""
    pod, message = pod_of(report), report["out_of_memory"]
    if refused := [each for each in too_big if message.startswith(f"{each['name']} ")]:
        verdict, pod = verdict_on_program(refused[-1]), refused[-1]["pod"]
        detail = f"{peak} {verdict.headline}. {verdict.detail}".lstrip()
    elif peak:
        detail = f"{peak} More than that was refused."
    else:
        detail = "The first thing that a device was to hold was refused."
    if report["outcome"] == "finished" and peak:  # The script has caught the error, and gone on.
        return Verdict("doubtful", f"Finished on {pod_of(report)}, after a refusal", detail)
    return Verdict("bad", f"Out of memory on {pod}", detail)


def verdict_on_program(program: Document) -> Verdict:
    memory, fits = program["memory"], program["fits"]
    total, limit = memory["total_bytes"], memory["limit_bytes"]
    needed = _share(total, limit) if limit else format_bytes(total)
    return Verdict(
        "bad" if not fits else "doubtful" if program["findings"] else "good",
        f"{program['name']} {'fits' if fits else 'does not fit'} on {program['pod']}",
        f"It needs an estimated {needed} on a device{'' if limit else ', with the limit off'}.",
    )


def memory_parts(program: Document) -> str:
    argument, output, alias, temp = (
        format_bytes(program["memory"][f"{part}_bytes"])
        for part in ("argument", "output", "alias", "temp")
    )
    return f"Arguments {argument}, outputs {output} (of which {alias} donated), temporaries {temp}."


def sent_bytes(program: Document) -> int:
    return sum(each["bytes"] * each["count"] for each in program["collectives"])


def by_cost(programs: Iterable[Document]) -> list[Document]:
    """Sorts programs by the time of all calls, longest first. One that never ran counts once."""
    return sorted(programs, key=lambda each: -times.expected_seconds(each) * _calls(each))


def by_line(programs: Iterable[Document]) -> list[Line]:
    """Sums the collectives of all calls by source line, and returns the costliest line first."""
    lines: dict[object, Line] = {}
    for program in programs:
        for each in program["collectives"]:
            axes, count = tuple(each["axes"]), each["count"] * _calls(program)
            key = each["source"], each["kind"], axes, each["group_size"], each["crosses_slices"]
            line = lines.setdefault(key, Line(*key))
            line.count += count
            line.bytes += count * each["bytes"]
            line.seconds += count * each["seconds"]
            exposed = each.get("total_exposed_seconds", each["count"] * each["seconds"])
            line.exposed_seconds += _calls(program) * exposed
            line.is_count_known &= each["is_count_known"]
    return sorted(lines.values(), key=lambda each: -each.seconds)


def _calls(program: Document) -> int:
    return program.get("calls") or 1


def _share(part: int, whole: int) -> str:
    return f"{format_bytes(part)} of {format_bytes(whole)} ({part / whole:.1%})"
