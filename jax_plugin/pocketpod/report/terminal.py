"""Renders a run's summary, or one program's analysis, as plain text."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.report import figures, real_time, times
from pocketpod.report.document import Document

_MAX_PROGRAMS, _MAX_BUFFERS, _MAX_LINES, _MAX_FINDINGS = 3, 5, 8, 8
_MAX_TIMED_LINES, _MAX_UNPRICED = 5, 3
_WIDTH = 100


def run(report: Document, folder: Path | None) -> str:
    verdict = figures.verdict_on_run(report)
    headline = verdict.headline
    if report.get("is_default_topology"):
        # The verdict may be on a program that was compiled for another pod.
        pod = re.escape(f" on {figures.pod_of(report)}")
        headline = re.sub(f"{pod}(?=,|$)", r"\g<0> (the default topology)", headline)
    lines = [f"{headline}. {verdict.detail}"]
    if programs := figures.by_cost(report["programs"]):
        rows = [
            (
                text.shortened(each["name"]),
                text.counted(each["calls"], "call"),
                text.format_seconds(times.expected_seconds(each)),
                f"{format_bytes(each['memory']['total_bytes'])} of HBM",
                f"{format_bytes(figures.sent_bytes(each))} in collectives",
            )
            for each in programs[:_MAX_PROGRAMS]
        ]
        which = f"The costliest of {len(programs):,} programs" if len(programs) > 1 else "Programs"
        first = programs[0]
        lines.append(f"{text.shortened(first['name'])} takes {times.estimate(first)}.")
        lines += _wrapped(times.in_words(first), "  ")
        lines += f"{which}, with estimates for one call:", text.columns(rows, numbers=[1, 2, 3, 4])
        lines += unpriced(programs)
    lines += _wrapped(real_time.describe(report), "")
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
        lines += _wrapped(each["message"], "    ")
    return text.printable("\n".join([*lines, *_rest(len(found), _MAX_FINDINGS)]))


def collectives(data: Document) -> str:
    lines = figures.by_line([data])
    rows = [
        (
            text.format_seconds(line.seconds),
            f"{text.format_share(line.exposed_share)} exposed",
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
    return "\n".join([head, text.columns(rows, [0, 1, 2, 4]), *_rest(len(lines), _MAX_LINES)])


def time(data: Document) -> Iterator[str]:
    """Yields the lines that say how long a call takes, and where that time goes."""
    yield f"It takes {times.estimate(data)}:"
    rows = [
        (text.format_seconds(part.seconds), text.format_share(part.share), part.label)
        for part in times.main_parts(data)
    ]
    yield from text.columns(rows, numbers=[0, 1]).splitlines()
    yield from unpriced([data])
    by_line = [
        (
            text.format_seconds(line["seconds"]),
            text.format_share(line["seconds"] / data["expected_seconds"]),
            text.short_source(line["source"]),
            text.short_path(line["scope"]),
            text.shortened(line["op"]),
        )
        for line in times.main_lines(data, _MAX_TIMED_LINES)
    ]
    if by_line:
        yield "The costliest source lines, with their scopes and main ops:"
        yield text.columns(by_line, numbers=[0, 1])


def unpriced(programs: Sequence[Document]) -> list[str]:
    """Returns the lines that name what the estimates leave out or guess, if there is any."""
    groups = times.unpriced(programs)
    lines = ["Not fully priced:"] if groups else []
    for what, sources in [*groups.items()][:_MAX_UNPRICED]:
        lines += _wrapped(
            what + (f", at {times.some_of(sources)}" if sources else ""), "  ", "    "
        )
    return [*lines, *_rest(len(groups), _MAX_UNPRICED)]


def _program(data: Document) -> Iterator[str]:
    verdict = figures.verdict_on_program(data)
    yield f"{verdict.headline}. {verdict.detail}"
    yield from time(data)
    yield figures.memory_parts(data)
    if buffers := data["memory"]["largest"][:_MAX_BUFFERS]:
        yield text.buffer_table(buffers)
    yield collectives(data)
    yield findings(data["findings"])


def _wrapped(paragraph: str, indent: str, later_indent: str | None = None) -> list[str]:
    return textwrap.wrap(
        paragraph,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=later_indent or indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _rest(count: int, shown: int) -> list[str]:
    return [f"  and {count - shown:,} more"] if count > shown else []
