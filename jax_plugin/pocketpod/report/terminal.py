"""Renders a run's summary, or one program's analysis, as plain text."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.report import figures
from pocketpod.report.document import Document

_MAX_PROGRAMS, _MAX_BUFFERS, _MAX_LINES, _MAX_FINDINGS = 3, 5, 8, 8
_WIDTH = 100


def run(report: Document, folder: Path | None) -> str:
    verdict = figures.verdict_on_run(report)
    lines = [f"{verdict.headline}. {verdict.detail}"]
    if programs := figures.by_cost(report["programs"]):
        rows = [
            (
                text.shortened(each["name"]),
                text.counted(each["calls"], "call"),
                figures.time_of(each),
                f"{format_bytes(each['memory']['total_bytes'])} of HBM",
                f"{format_bytes(figures.sent_bytes(each))} in collectives",
            )
            for each in programs[:_MAX_PROGRAMS]
        ]
        which = f"The costliest of {len(programs):,} programs" if len(programs) > 1 else "Programs"
        lines += f"{which}, with estimates for one call:", text.columns(rows, numbers=[1, 3, 4])
    lines.append(findings(report["findings"]))
    if folder:
        lines.append(f"Report: {text.relative(str(folder / 'report.html'))}")
    return text.printable("\n".join(lines))


def program(data: Document) -> str:
    return text.printable("\n".join(_program(data)))


def findings(found: Sequence[Document]) -> str:
    lines = [text.counted(len(found), "finding") + ":" if found else "No findings."]
    for each in found[:_MAX_FINDINGS]:
        lines.append(f"  {each['code']} at {text.relative(each['source']) or 'an unknown line'}")
        lines += textwrap.wrap(
            each["message"],
            _WIDTH,
            initial_indent="    ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    return text.printable("\n".join([*lines, *_rest(len(found), _MAX_FINDINGS)]))


def collectives(data: Document) -> str:
    lines = figures.by_line([data])
    rows = [
        (
            text.format_seconds(line.seconds),
            f"{line.count:,}{'' if line.is_count_known else '+'} x",
            line.kind,
            format_bytes(line.bytes),
            f"in groups of {line.group}",
            text.relative(line.source),
        )
        for line in lines[:_MAX_LINES]
    ]
    if not rows:
        return "No collectives."
    head = "Collectives by source line, with their estimated time and their bytes in all:"
    return "\n".join([head, text.columns(rows, [0, 1, 3]), *_rest(len(lines), _MAX_LINES)])


def _program(data: Document) -> Iterator[str]:
    verdict = figures.verdict_on_program(data)
    yield f"{verdict.headline}. {verdict.detail}"
    yield figures.memory_parts(data)
    if buffers := data["memory"]["largest"][:_MAX_BUFFERS]:
        yield text.buffer_table(buffers)
    alone = {name: text.format_seconds(seconds) for name, seconds in data["seconds"].items()}
    yield f"A call takes an estimated {figures.time_of(data)}:"
    rows = [
        (alone["compute"], "compute", text.format_flops(data["flops"])),
        (alone["memory"], "memory", format_bytes(data["hbm_traffic_bytes"])),
        (alone["network"], "network", format_bytes(figures.sent_bytes(data))),
    ]
    yield text.columns(rows, numbers=[0, 2])
    for source in data["unknown_loops"]:
        yield f"The loop at {text.relative(source)} has an unknown length, and counts as one trip."
    yield collectives(data)
    yield findings(data["findings"])


def _rest(count: int, shown: int) -> list[str]:
    return [f"  and {count - shown:,} more"] if count > shown else []
