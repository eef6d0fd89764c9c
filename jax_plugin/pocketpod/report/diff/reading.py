"""Reads a report of any released version, or says why a path holds none that can be compared."""

import collections
import json
from pathlib import Path
from typing import Any

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.analysis.findings import Finding
from pocketpod.report import document, figures, files, times
from pocketpod.report.diff.fields import FieldError, Fields
from pocketpod.report.diff.runs import Figure, Line, Program, Run

_MAX_FILE_BYTES = 256 << 20
# A report lists no more than this many of a program's lines and buffers.
_LISTED_LINES, _LISTED_BUFFERS = 20, 10
_HOW_TO_MAKE_ONE = "To make a report: pocketpod run --report FOLDER SCRIPT"


class ReportError(ValueError):
    """A path holds no report, or two reports cannot be compared."""


def read(path: Path) -> Run:
    """Returns the run whose report is the file `path`, or is in that folder."""
    try:
        file = _report_in(path) if path.is_dir() else path
        data = _load(file)
    except FileNotFoundError:
        raise ReportError(f"{path} does not exist. {_HOW_TO_MAKE_ONE}") from None
    except OSError as error:
        raise ReportError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    _check_format(data, file)
    try:
        report = Fields(data)
        if (outcome := report.text("outcome")) == "unfinished":
            raise ReportError(
                f"{file} is the report of an unfinished run, which is still going or was killed. "
                "Let the run finish, and compare again."
            )
        if outcome not in ("finished", "failed"):
            raise FieldError("outcome is none of finished, failed and unfinished")
        return _run(report)
    except FieldError as error:
        raise ReportError(f"{file} is not a valid report: {error}.") from None


def _report_in(folder: Path) -> Path:
    if (folder / "report.json").exists():
        return folder / "report.json"
    inner = min(folder.glob("*/report.json"), default=None)
    inner = inner or min(folder.glob("candidates/**/report.json"), default=None)
    example = f", such as {inner.parent}" if inner else ""
    if (folder / "plan.json").exists():
        raise ReportError(
            f"{folder} holds a plan, and not the report of one run. Give the folder of one of its "
            f"candidates{example}."
        )
    advice = f"Give a folder that has one{example}." if inner else _HOW_TO_MAKE_ONE
    raise ReportError(f"{folder} has no report.json. {advice}")


def _load(file: Path) -> Any:
    with file.open("rb") as stream:
        content = stream.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        limit = format_bytes(_MAX_FILE_BYTES)
        raise ReportError(f"{file} is too large to be a report. The limit is {limit}.")
    if not content:
        raise ReportError(f"{file} is not a report: it is empty.")
    try:
        return json.loads(content)
    except RecursionError:
        raise ReportError(f"{file} is not a report: it is nested too deeply.") from None
    except ValueError as error:
        if files.is_page(content):
            raise ReportError(
                f"{file} is a page for a browser, and not a report's data. Give the report.json "
                "beside it, or its folder."
            ) from None
        raise ReportError(
            f"{file} is not a report: it is not JSON, or is cut short ({error})."
        ) from None


def _check_format(data: Any, file: Path) -> None:
    top = data if isinstance(data, dict) else {}
    version = top.get("version")
    if "candidates" in top:
        raise ReportError(
            f"{file} is a plan, and not the report of one run. Give the folder of one of its "
            "candidates."
        )
    if isinstance(version, int | float) and version > document.VERSION:
        raise ReportError(
            f"{file} has version {version}, and this pocketpod reads reports up to version "
            f"{document.VERSION}. Upgrade pocketpod."
        )
    if not files.is_report(top) or version not in range(1, document.VERSION + 1):
        raise ReportError(f"{file} is JSON, but is not a pocketpod report. {_HOW_TO_MAKE_ONE}")


def _run(report: Fields) -> Run:
    listed = report.objects("programs")
    programs = [*map(_program, listed)]
    largest = max((each.costs[Figure.HBM] for each in programs), default=0)
    return Run(
        pod=figures.pod_of(
            {"topology": report.text("topology"), "slices": report.number("slices")}
        ),
        has_failed=report.text("outcome") == "failed",
        error=report.text("error", ""),
        out_of_memory=report.text("out_of_memory", ""),
        # A script that only compiles holds nothing, so its largest program stands for its peak.
        peak_hbm_bytes=report.number("peak_hbm_bytes") or largest,
        hbm_limit_bytes=report.number("hbm_limit_bytes") if report.has("hbm_limit_bytes") else None,
        chip_hbm_bytes=report.number("chip_hbm_bytes"),
        is_legacy=not all(each.has("expected_seconds") for each in listed),
        release=report.text("pocketpod", ""),
        programs=programs,
        left_out=report.texts("left_out", is_optional=True),
        findings=[*map(_finding, report.objects("findings"))],
    )


def _finding(found: Fields) -> Finding:
    return Finding(
        found.text("code"),
        found.text("message"),
        found.text("source"),
        int(found.number("bytes")),
        found.text("subject"),
    )


def _program(program: Fields) -> Program:
    memory, loops = program.object("memory"), program.texts("unknown_loops")
    buffers, timed = memory.objects("largest"), program.objects("time_by_line", is_optional=True)
    collectives = program.objects("collectives")
    by_kind: dict[str, float] = collections.defaultdict(int)
    for each in collectives:
        by_kind[each.text("kind")] += _payload(each)
    return Program(
        name=program.text("name"),
        pod=program.text("pod"),
        source=program.text("source"),
        calls=int(program.number("calls")),
        fits=program.flag("fits"),
        costs={
            Figure.TIME: _seconds(program),
            Figure.FLOPS: program.number("flops"),
            Figure.HBM: memory.number("total_bytes"),
            Figure.TRAFFIC: sum(map(_sent, collectives)),
            Figure.BETWEEN_SLICES: sum(_sent(c) for c in collectives if c.flag("crosses_slices")),
        },
        traffic_by_kind=dict(by_kind),
        prefetch_bytes=memory.number("prefetch_bytes") if memory.has("prefetch_bytes") else 0,
        argument_bytes=memory.number("argument_bytes"),
        state_bytes=min(memory.number("argument_bytes"), memory.number("output_bytes")),
        work=sum(program.number_map("seconds").values()),
        arguments={b.text("name"): _type_of(b) for b in buffers if b.text("kind") == "argument"},
        splits={
            (_name_of(each), _type_of(each)): each.text("sharding").startswith("split")
            for each in buffers
            if each.text("kind") != "temporary"
        },
        lines=_lines(timed, collectives, buffers),
        cutoffs={
            Figure.TIME: _cutoff(timed, "seconds", _LISTED_LINES),
            Figure.HBM: _cutoff(buffers, "bytes", _LISTED_BUFFERS),
        },
        has_kernels=program.has("breakdown")
        and bool(program.number_map("breakdown").get("kernels")),
        unknown_loops=len(loops),
        unpriced=frozenset(
            each.text("what")
            for each in program.objects("unpriced", is_optional=True)
            if not each.flag("is_assumption") and each.text("source") not in loops
        ),
    )


def _seconds(program: Fields) -> float:
    if program.has("expected_seconds"):
        return program.number("expected_seconds")
    return sum(program.numbers("step_seconds")) / 2


def _payload(collective: Fields) -> float:
    return collective.number("bytes") * collective.number("count")


def _sent(collective: Fields) -> float:
    """An all-reduce loads the links as a reduce-scatter and an all-gather of its payload do."""
    return _payload(collective) * (2 if collective.text("kind") == "all-reduce" else 1)


def _name_of(buffer: Fields) -> str:
    """Leaves out the program in an output's name, such as "result[0] of jit_step"."""
    return buffer.text("name").partition(" of jit")[0]


def _type_of(array: Fields) -> str:
    return text.array_type(array.text("dtype"), [*map(int, array.numbers("shape"))])


def _cutoff(listed: list[Fields], key: str, most: int) -> float:
    return min(each.number(key) for each in listed) if len(listed) >= most else 0


def _lines(timed: list[Fields], collectives: list[Fields], buffers: list[Fields]) -> list[Line]:
    lines: dict[tuple[str, str], Line] = {}

    def add(place: tuple[str, str], figure: Figure, cause: str, cost: float, *traits: str) -> Line:
        line = lines.setdefault(place, Line(*place))
        line.parts[figure, cause] = line.parts.get((figure, cause), 0) + cost
        line.traits.update(filter(None, traits))
        return line

    for each in timed:
        op, scope = each.text("op"), each.text("scope")
        where = f" in {text.short_path(scope)}" if scope else ""
        for part in times.parts(each.number_map("breakdown")) or [times.Part(op, 0, 1)]:
            seconds = part.share * each.number("seconds")
            add((each.text("source"), ""), Figure.TIME, part.label + where, seconds, op, scope)
    for each in collectives:
        kind, axes = each.text("kind"), ", ".join(each.texts("axes"))
        place, cause = (each.text("source"), ""), f"{kind} over {axes}" if axes else kind
        add(place, Figure.TRAFFIC, cause, _sent(each), kind, cause).arrays.add(_type_of(each))
        if each.flag("crosses_slices"):
            add(place, Figure.BETWEEN_SLICES, cause, _sent(each))
    for each in buffers:
        kind, name, array = each.text("kind"), _name_of(each), _type_of(each)
        source = "" if kind == "argument" else each.text("source")
        place = (source, "" if source or kind == "temporary" else name)
        op = name.rpartition("/")[2]  # A temporary's name starts with that of its function.
        add(place, Figure.HBM, f"{kind} {array}", each.number("bytes"), op).arrays.add(array)
    return [*lines.values()]
