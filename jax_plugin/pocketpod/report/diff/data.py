"""Prints all of a comparison as JSON, which docs/formats.md describes."""

import dataclasses
import json
import math

from pocketpod.report.diff import wording
from pocketpod.report.diff.comparison import Change, Comparison, Judged, ProgramChange
from pocketpod.report.diff.lines import LineChange
from pocketpod.report.diff.runs import Line, Program
from pocketpod.report.document import Document

VERSION = 1


def render(comparison: Comparison) -> str:
    problems = [
        {
            "code": each.code,
            "program": each.program or None,
            "message": "".join(wording.problem(each)),
        }
        for each in comparison.problems
    ]
    return json.dumps(
        {
            "version": VERSION,
            "pod": comparison.after.pod,
            "verdict": comparison.verdict,
            "fail_over": comparison.limit,
            "fails": comparison.fails,
            "problems": problems,
            "regressions": [*map(_regression, comparison.regressions)],
            "peak_hbm_bytes": _change(comparison.peak_hbm),
            "totals": {figure: _change(each) for figure, each in comparison.totals.items()},
            "programs": [*map(_program, comparison.programs)],
            "findings": dataclasses.asdict(comparison.findings),
            "notes": [*map("".join, wording.notes(comparison))],
        }
    )


def _change(change: Change) -> Document:
    ratio = None if math.isinf(change.ratio) else change.ratio
    return {"before": change.before, "after": change.after, "change": ratio}


def _regression(judged: Judged) -> Document:
    program = judged.program.latest.name if judged.program else None
    return {"program": program, "figure": judged.figure, **_change(judged.change)}


def _program(change: ProgramChange) -> Document:
    def side(program: Program | None) -> Document | None:
        if program is None:
            return None
        return {"name": program.name, "source": program.source, "calls": program.calls}

    return {
        "name": change.latest.name,
        "before": side(change.before),
        "after": side(change.after),
        "is_judged": change.is_major,
        "figures": {figure: _change(each) for figure, each in change.figures.items()},
        "traffic_by_kind": {kind: _change(each) for kind, each in change.traffic_by_kind.items()},
        "lines": [*map(_line, change.lines)],
    }


def _line(change: LineChange) -> Document:
    def place(line: Line | None) -> str | None:
        return (line.name or line.source) if line else None

    return {
        "before": place(change.before),
        "after": place(change.after),
        "figure": change.figure,
        "growth": change.growth,
        "cause": change.cause,
    }
