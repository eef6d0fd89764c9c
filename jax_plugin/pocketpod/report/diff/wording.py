"""Puts a comparison into about a screen of sentences and tables."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.analysis.findings import Finding
from pocketpod.report.diff.comparison import (
    Change,
    Comparison,
    Judged,
    Problem,
    ProgramChange,
    has_two_models,
)
from pocketpod.report.diff.layout import Item, Phrase, Quote, Row, Screen, Section
from pocketpod.report.diff.lines import LineChange
from pocketpod.report.diff.runs import NEGLIGIBLE_BYTES, Figure, Program, Run

_MAX_PROGRAMS, _MAX_LINES, _MAX_FINDINGS, _MAX_MESSAGES = 3, 6, 5, 2
_MAX_PROBLEMS, _MAX_REASONS, _MAX_KINDS = 3, 4, 7
_MAX_NAME = 60
_LABELS = {
    Figure.TIME: "time",
    Figure.FLOPS: "FLOPs",
    Figure.HBM: "HBM",
    Figure.TRAFFIC: "traffic",
    Figure.BETWEEN_SLICES: "traffic between slices",
}
_TRAFFIC = (Figure.TRAFFIC, Figure.BETWEEN_SLICES)
_HEADLINES = {
    "failed": "The change fails on ",
    "incomplete": "The change cannot be judged on ",
    "worse": "Worse on ",
    "mixed": "Partly worse and partly better on ",
    "better": "Better on ",
    "not-worse": "Nothing that can be compared is worse on ",
    "similar": "Little change on ",
    "unchanged": "No change on ",
}
_REASONS = {
    "failed": "its failed run",
    "out-of-memory": "running out of memory",
    "too-big": "not fitting",
    "left-out": "what is left out",
    "missing-step": "the missing step",
    "nothing-ran": "having nothing to compare",
    "unpriced": "what is not priced",
}


def screen(comparison: Comparison) -> Screen:
    major = [each for each in comparison.programs if each.is_major]
    over = [each.program for each in comparison.regressions]
    # The costliest program is shown even if it is unchanged.
    worth_showing = [each for each in major if each is major[0] or _is_news(each)]
    worth_showing.sort(key=lambda each: (not any(each is p for p in over), not each.has_changed))
    shown, unshown = worth_showing[:_MAX_PROGRAMS], worth_showing[_MAX_PROGRAMS:]
    problems = [*map(problem, comparison.problems[:_MAX_PROBLEMS])]
    if rest := len(comparison.problems[_MAX_PROBLEMS:]):
        problems.append([f"There are more such problems: {rest:,}."])
    return Screen(
        headline=[_HEADLINES[comparison.verdict], _name(comparison.after.pod), "."],
        problems=problems,
        table=[*_table(comparison, shown)],
        lines=[*_sections(shown, comparison.after)],
        findings_title=_findings_title(comparison),
        findings=_findings(comparison),
        notes=[
            *_unshown(comparison, sum(each.has_changed for each in unshown)),
            *notes(comparison),
        ],
        conclusion=_conclusion(comparison),
    )


def problem(found: Problem) -> Phrase:
    first_line = found.detail.strip().partition("\n")[0].removesuffix(" The largest:")
    name, detail = _name(found.program), Quote(first_line)
    partial = "and its figures cover only what ran."
    sentences: dict[str, Phrase] = {
        "failed": [f"The run failed, {partial}", " " * bool(detail), detail],
        "out-of-memory": [f"The run ran out of memory, {partial} ", detail],
        "too-big": [name or "The run", " does not fit in HBM."],
        "left-out": [name, " is left out of the report, since its analysis failed."],
        "missing-step": ["The baseline's step ", name, " did not run, nor anything like it."],
        "nothing-ran": ["The run did not use the pod, so there is nothing to compare."],
        "unpriced": [name, " may cost more than is shown, since it now has ", detail, "."],
    }
    return sentences[found.code]


def notes(comparison: Comparison) -> Iterator[Phrase]:
    """Yields what the reader must know of the reports to trust the figures."""
    before, after = comparison.before, comparison.after
    if has_two_models(before, after):
        which = "baseline" if before.is_legacy else "later report"
        yield [
            f"The {which} is from pocketpod 0.1, which estimated time and memory in another way. "
            "So times are not compared, but FLOPs, and HBM counts only if it grows by more than "
            f"that explains. Make the {which} again with this version."
        ]
    elif before.is_legacy and after.is_legacy:
        yield ["Both reports are from pocketpod 0.1, whose times are at peak rates and too short."]
    elif before.release and after.release and before.release != after.release:
        old, new = _name(before.release), _name(after.release)
        yield [
            "The reports are from pocketpod ",
            old,
            " and ",
            new,
            ", whose estimates may differ.",
        ]
    if before.has_failed:
        yield ["The baseline's run failed, so only the programs that both runs have are judged."]
    elif before.left_out:
        yield [
            "The baseline leaves out ",
            _name(before.left_out[0]),
            ", so no new program is judged.",
        ]
    if before.out_of_memory and after.out_of_memory and not comparison.problems:
        yield ["Both runs went on after an out-of-memory error."]
    peak, limit = comparison.peak_hbm, comparison.limit or 0
    if peak.ratio > limit and peak.after - peak.before <= NEGLIGIBLE_BYTES:
        yield [f"Peak HBM counts only if it grows by more than {_bytes(NEGLIGIBLE_BYTES)}."]
    traffic = (each.change for each in comparison.judged if each.figure in _TRAFFIC)
    if any(0 < each.after - each.before <= each.slack and each.ratio > limit for each in traffic):
        yield ["Traffic does not count where it grows by no more than a few small arrays."]
    if before.hbm_limit_bytes != after.hbm_limit_bytes:
        was, now = (
            _bytes(run.hbm_limit_bytes) if run.hbm_limit_bytes else "off" for run in (before, after)
        )
        yield [f"--hbm was {was} and is {now}. Estimates and findings depend on it."]


def _is_news(change: ProgramChange) -> bool:
    old, new = change.before, change.after
    return change.has_changed or bool(
        old and new and (old.name, old.calls) != (new.name, new.calls)
    )


def _table(comparison: Comparison, shown: Sequence[ProgramChange]) -> Iterator[Row]:
    over = [each.change for each in comparison.regressions]

    def row(label: str, depth: int, figure: Figure, change: Change) -> Row:
        cells = *map(_formatter(figure), (change.before, change.after)), _percent(change)
        return Row([label], depth, cells, any(change is each for each in over))

    peak = row("Peak HBM", 0, Figure.HBM, comparison.peak_hbm)
    is_cut_short = comparison.before.has_failed or comparison.after.has_failed
    if is_cut_short and not any(comparison.peak_hbm is each for each in over):
        peak = dataclasses.replace(peak, cells=(*peak.cells[:2], "unknown"))
    yield peak
    for program in shown:
        rows, is_first = [], program is shown[0]
        is_full = is_first or program is comparison.programs[0]
        for figure, change in program.figures.items():
            is_empty = figure is Figure.BETWEEN_SLICES and not (change.before or change.after)
            if change.ratio or (is_full and not is_empty):
                rows.append(row(_LABELS[figure], 1, figure, change))
            if figure is Figure.TRAFFIC and is_first and program.has_changed:
                kinds = [*program.traffic_by_kind.items()][:_MAX_KINDS]
                rows += (row(_collective(kind), 2, figure, each) for kind, each in kinds)
        yield Row(_title(program, comparison))
        yield from (_without_missing_side(each, program) for each in rows)
    if comparison.totals:
        yield Row(["All calls, for as many steps"])
    for figure, change in comparison.totals.items():
        if change.before or change.after:
            yield row(_LABELS[figure], 1, figure, change)


def _without_missing_side(row: Row, program: ProgramChange) -> Row:
    if program.before and program.after:
        return row
    before, after, _ = row.cells
    return dataclasses.replace(row, cells=("", after, "") if program.after else (before, "", ""))


def _title(change: ProgramChange, comparison: Comparison) -> Phrase:
    old, new, latest = change.before, change.after, change.latest
    name, calls = _name(latest.name), text.counted(latest.calls, "call")
    if not (old and new):
        return [name, " at ", *_source(latest.source), f" ({'new' if new else 'gone'}, {calls})"]
    calls = calls if old.calls == new.calls else f"{calls}, was {old.calls:,}"
    renamed = ["was ", _name(old.name), "; "] if old.name != new.name else []
    return [name, *_told_apart(new, comparison.after), " (", *renamed, f"{calls})"]


def _told_apart(program: Program, run: Run) -> Phrase:
    """Returns an argument or the line that tells a program from others of its name, if any."""
    others = [each for each in run.programs if each.name == program.name and each is not program]
    for name, array in program.arguments.items():
        if others and all(each.arguments.get(name, array) != array for each in others):
            return [" for ", _name(f"{name} {array}")]
    return [" at ", *_source(program.source)] if others else []


def _sections(shown: Sequence[ProgramChange], run: Run) -> Iterator[Section]:
    room = _MAX_LINES
    for program in shown:
        # Each figure gets its first line before any gets its second.
        ranks = [
            sum(earlier.figure is each.figure for earlier in program.lines[:i])
            for i, each in enumerate(program.lines)
        ]
        kept = sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:room])
        if kept:
            title = [
                "The lines that explain most of the change in ",
                _name(program.latest.name),
                *_told_apart(program.latest, run),
                ":",
            ]
            yield Section(title, [_line(program.lines[i]) for i in kept])
        room -= len(kept) + 2 * bool(kept)
        if room <= 0:
            return


def _line(change: LineChange) -> Sequence[Phrase]:
    line = change.after or change.before
    assert line
    growth = f"{'+' if change.growth > 0 else '-'}{_formatter(change.figure)(abs(change.growth))}"
    place: Phrase = [_name(line.name)] if line.name else _source(line.source)
    if line.source and not change.after:
        place = [*place, " (before)"]
    label = _LABELS[change.figure].removeprefix("traffic ")
    return [growth], [label], place, [Quote(change.cause, _MAX_NAME)]


def _findings_title(comparison: Comparison) -> str:
    found = comparison.findings
    counts = {"new": found.new, "gone": found.gone, "accepted": found.accepted}
    listed = ", ".join(f"{len(each):,} {word}" for word, each in counts.items() if each)
    return f"Findings: {listed}." if listed else "No findings."


def _findings(comparison: Comparison) -> list[Item]:
    def item(word: str, finding: Finding, message: str) -> Item:
        return Item(
            [f"{word}: ", _kind(finding.code), " at ", *_source(finding.source)], Quote(message)
        )

    found = comparison.findings
    items = [
        item("new", each, each.message if i < _MAX_MESSAGES else "")
        for i, each in enumerate(found.new)
    ]
    items += (item("gone", each, "") for each in found.gone)
    rest = len(items) - _MAX_FINDINGS
    return items[:_MAX_FINDINGS] + [Item([f"and {rest:,} more"], Quote(""))] * (rest > 0)


def _unshown(comparison: Comparison, major: int) -> Iterator[Phrase]:
    if major:
        yield [f"Also changed: {text.counted(major, 'more program')}. --format json has all."]
    if small := sum(each.has_changed and not each.is_major for each in comparison.programs):
        programs = text.counted(small, "small or initializing program")
        yield [f"Not judged: {programs} that changed, came or went."]


def _conclusion(comparison: Comparison) -> Phrase:
    if comparison.limit is None:
        return []
    flag = f"--fail-over {100 * comparison.limit:g}%"
    if not comparison.fails:
        return [f"{flag} passes this change."]
    codes = dict.fromkeys(each.code for each in comparison.problems)
    reasons: list[Phrase] = [[_REASONS[code]] for code in codes]
    if comparison.findings.new:
        reasons.append([text.counted(len(comparison.findings.new), "new finding")])
    reasons += map(_reason, comparison.regressions)
    if len(reasons) > _MAX_REASONS + 1:
        reasons[_MAX_REASONS:] = [[f"{len(reasons) - _MAX_REASONS:,} more figures"]]
    words = [f"{flag} fails this change, for "]
    for i, reason in enumerate(reasons):
        words += ["" if i == 0 else " and " if i == len(reasons) - 1 else ", ", *reason]
    return [*words, "."]


def _reason(judged: Judged) -> Phrase:
    label, growth = _LABELS[judged.figure], f" ({_percent(judged.change)})"
    if judged.program:
        return [f"the {label} of ", _name(judged.program.latest.name), growth]
    return ["peak HBM" if judged.figure is Figure.HBM else f"the {label} of all calls", growth]


def _percent(change: Change) -> str:
    percent = 100 * change.ratio
    if not percent or math.isinf(percent):
        return "from 0" if percent else "same"
    size = abs(percent)
    digits = 0 if size >= 99.95 else 1 if size >= 0.995 else 2
    return f"{percent:+,.{digits}f}%" if size >= 0.01 else f"{'+' if percent > 0 else '-'}<0.01%"


def _formatter(figure: Figure) -> Callable[[float], str]:
    others = {Figure.TIME: text.format_seconds, Figure.FLOPS: text.format_flops}
    return others.get(figure, _bytes)


def _bytes(size: float) -> str:
    return format_bytes(round(size)) if size < 2**63 else f"{size:.3g} B"


def _name(name: str) -> Quote:
    return Quote(text.shortened(name))


def _kind(word: str) -> str:
    """Returns a finding's code or a collective's kind, which needs no quoting if it is ours."""
    is_plain = len(word) < _MAX_NAME and word.isascii() and word.replace("-", "").isalpha()
    return word if is_plain else _name(word)


def _collective(kind: str) -> str:
    return "all-reduce (counts twice)" if kind == "all-reduce" else _kind(kind)


def _source(source: str) -> Phrase:
    return [Quote(text.short_path(text.relative(source)))] if source else ["an unknown line"]
