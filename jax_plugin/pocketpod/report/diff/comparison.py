"""Judges what has changed between two runs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from pocketpod.report.diff import findings, lines, pairing, programs, runs, steps
from pocketpod.report.diff.lines import LineChange
from pocketpod.report.diff.places import Places
from pocketpod.report.diff.reading import ReportError
from pocketpod.report.diff.runs import Figure, Program, Run

# Equal programs may add their times in another order.
_ROUNDING = 1e-9
# Without a limit, a figure counts as better or worse if it has changed by more than this.
_DEFAULT_LIMIT = 0.01
# Besides prefetching, a large program's estimate of memory is within this of pocketpod 0.1's.
_LEGACY_HBM_MARGIN = 0.1
# Traffic of this share of a program's HBM, such as the sum of one more metric, is negligible.
_NEGLIGIBLE_TRAFFIC_SHARE = 1e-4
_FAILURES = ("failed", "out-of-memory", "too-big")


@dataclasses.dataclass(frozen=True)
class Change:
    """One figure of both runs."""

    before: float
    after: float
    slack: float = 0
    """The growth that says nothing of the user's change. It is infinite if none does."""

    @property
    def ratio(self) -> float:
        """The growth as a fraction of `before`. Growth from zero is infinite."""
        if math.isclose(self.before, self.after, rel_tol=_ROUNDING):
            return 0
        return self.after / self.before - 1 if self.before else math.inf

    def rises_over(self, limit: float) -> bool:
        return self.after - self.before > self.slack and self.ratio > limit + _ROUNDING

    def falls_over(self, limit: float) -> bool:
        return self.before - self.after > self.slack and self.ratio < -limit


@dataclasses.dataclass(frozen=True)
class ProgramChange:
    """One call of a program in both runs. One side is None if the program is new or gone."""

    before: Program | None
    after: Program | None
    is_major: bool
    figures: Mapping[Figure, Change]
    traffic_by_kind: Mapping[str, Change]
    lines: Sequence[LineChange]

    @property
    def latest(self) -> Program:
        program = self.after or self.before
        assert program
        return program

    @property
    def has_changed(self) -> bool:
        changes = (*self.figures.values(), *self.traffic_by_kind.values())
        return not (self.before and self.after) or any(each.ratio for each in changes)


@dataclasses.dataclass(frozen=True)
class Judged:
    """A figure that a limit applies to."""

    figure: Figure
    change: Change
    program: ProgramChange | None = None
    """None stands for the whole run."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """A reason why the later run cannot pass, whatever its figures are."""

    code: str
    program: str = ""
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Comparison:
    before: Run
    after: Run
    limit: float | None
    """The fraction by which a figure may grow, or None if nothing is to fail."""
    peak_hbm: Change
    totals: Mapping[Figure, Change]
    """The sums over the major programs' calls. It is empty if single calls tell all."""
    programs: Sequence[ProgramChange]
    """The major programs come first, the costliest first."""
    findings: findings.Findings
    problems: Sequence[Problem]

    @property
    def judged(self) -> list[Judged]:
        every = [Judged(Figure.HBM, self.peak_hbm)]
        for program in self.programs:
            is_in_both = program.before and program.after
            if program.is_major and is_in_both and not self._is_merger(program):
                every += (Judged(*each, program) for each in program.figures.items())
        return every + [Judged(*each) for each in self.totals.items()]

    def _is_merger(self, change: ProgramChange) -> bool:
        """Returns whether a renamed program may have absorbed another, so only their sum tells."""
        old, new = change.before, change.after
        if not (self.totals and old and new and old.name != new.name and old.calls > 1):
            return False
        gone = (each.latest for each in self.programs if each.is_major and not each.after)
        return any(each.calls == old.calls for each in gone)

    @property
    def regressions(self) -> list[Judged]:
        """The figures that have grown by more than the limit. Without a limit there are none."""
        limit = self.limit
        return [each for each in self.judged if limit is not None and each.change.rises_over(limit)]

    @property
    def fails(self) -> bool:
        is_bad = self.problems or self.findings.new or self.regressions
        return self.limit is not None and bool(is_bad)

    @property
    def verdict(self) -> str:
        """One word for the whole change. docs/formats.md lists them."""
        if self.problems:
            has_failed = any(each.code in _FAILURES for each in self.problems)
            return "failed" if has_failed else "incomplete"
        limit = _DEFAULT_LIMIT if self.limit is None else self.limit
        changes = [each.change for each in self.judged]
        is_worse = self.findings.new or any(each.rises_over(limit) for each in changes)
        if has_two_models(self.before, self.after):  # What is lower may be so by the model alone.
            return "worse" if is_worse else "not-worse"
        is_better = (
            self.findings.gone
            or self.before.has_failed
            or any(each.falls_over(limit) for each in changes)
        )
        if is_worse or is_better:
            return "mixed" if is_worse and is_better else "worse" if is_worse else "better"
        has_changed = any(each.ratio for each in changes) or any(
            each.is_major and each.has_changed for each in self.programs
        )
        return "similar" if has_changed else "unchanged"


def compare(before: Run, after: Run, limit: float | None) -> Comparison:
    """Raises ReportError if the runs are for different pods."""
    _check_pods(before.pod, after.pod)
    pairs, places = programs.match(before, after), Places(before, after)
    if before.step in pairs:  # A script may compile for another pod than it runs on.
        _check_pods(before.step.pod, pairs[before.step].pod)
    gone, come = pairing.rest(before.programs, after.programs, pairs)
    sides: list[tuple[Program | None, Program | None]] = [*pairs.items()]
    sides += [(old, None) for old in gone] + [(None, new) for new in come]
    changes = [_program_change(old, new, before, after, places) for old, new in sides]
    places.learn((old.source, new.source) for old, new in pairs.items())
    changes.sort(key=lambda each: (not each.is_major, -_weight(each)))
    is_whole = not any(run.has_failed or run.left_out for run in (before, after))
    slack = max(runs.NEGLIGIBLE_BYTES, _hbm_slack(before, after, before.peak_hbm_bytes, after.step))
    if before.has_failed:
        slack = math.inf
    return Comparison(
        before,
        after,
        limit,
        peak_hbm=Change(before.peak_hbm_bytes, after.peak_hbm_bytes, slack),
        totals=_totals(changes) if is_whole else {},
        programs=changes,
        findings=findings.match(before, after, pairs, places),
        problems=[*_failures(before, after, changes), *_gaps(before, after, changes)],
    )


def has_two_models(before: Run, after: Run) -> bool:
    """Returns whether the runs' estimates come from different models of time and memory."""
    return bool(before.programs and after.programs) and before.is_legacy != after.is_legacy


def _check_pods(before: str, after: str) -> None:
    if before != after:
        raise ReportError(
            f"The reports are of different topologies: {before} before, and {after} after. Run "
            "both with the same --topology and --slices. To compare pods, use pocketpod plan."
        )


def _weight(change: ProgramChange) -> float:
    return max(runs.total_work(each) for each in (change.before, change.after) if each)


def _hbm_slack(before: Run, after: Run, size: float, program: Program | None) -> float:
    """Returns how much HBM may grow from `size` by the difference between two models alone."""
    if not has_two_models(before, after):
        return 0
    if after.is_legacy:  # The old estimate is many times the new one for some small programs.
        return math.inf
    return _LEGACY_HBM_MARGIN * size + (program.prefetch_bytes if program else 0)


def _program_change(
    old: Program | None, new: Program | None, before: Run, after: Run, places: Places
) -> ProgramChange:
    # To have become the step is not enough for a small program, such as an eager sum.
    is_major = old in before.major or bool(
        new and new in after.major and (runs.is_large(new) or before.is_like_step(new))
    )
    costs = [each.costs if each else dict.fromkeys(Figure, 0) for each in (old, new)]
    few_scalars = min(runs.NEGLIGIBLE_BYTES, _NEGLIGIBLE_TRAFFIC_SHARE * costs[0][Figure.HBM])
    slacks = {
        Figure.HBM: _hbm_slack(before, after, costs[0][Figure.HBM], new),
        Figure.TRAFFIC: few_scalars,
        Figure.BETWEEN_SLICES: few_scalars,
    }
    if any(each and each.has_kernels for each in (old, new)):
        slacks[Figure.FLOPS] = math.inf  # pocketpod 0.1 did not count the FLOPs of most kernels.
    is_across_models = has_two_models(before, after)
    left_out = Figure.TIME if is_across_models else Figure.FLOPS
    figures = {
        figure: Change(costs[0][figure], costs[1][figure], slacks.get(figure, 0))
        for figure in Figure
        if figure is not left_out
    }
    a, b = (each.traffic_by_kind if each else {} for each in (old, new))
    by_kind = {kind: Change(a.get(kind, 0), b.get(kind, 0)) for kind in sorted({*a, *b})}
    explained = []
    if old and new and is_major:
        paired = lines.match(old, new, places)
        places.learn((x.source, y.source) for x, y in paired if x and y)
        changed = (
            figure
            for figure, change in figures.items()
            if change.rises_over(0) or (change.falls_over(0) and not is_across_models)
        )
        explained = lines.explain(old, new, paired, changed)
    return ProgramChange(old, new, is_major, figures, by_kind, explained)


def _totals(changes: Sequence[ProgramChange]) -> dict[Figure, Change]:
    """Adds up the calls, if major programs have come or gone or are called more or less often."""
    major = [each for each in changes if each.is_major]
    calls = steps.comparable_calls([(each.before, each.after) for each in major])
    if all(math.isclose(old, new) for old, new in calls):
        return {}

    def total(figure: Figure) -> Change:
        terms = [(each.figures[figure], *n) for each, n in zip(major, calls, strict=True)]
        return Change(
            sum(change.before * old for change, old, _ in terms),
            sum(change.after * new for change, _, new in terms),
            sum(change.slack * new for change, _, new in terms),
        )

    return {figure: total(figure) for figure in runs.ADDITIVE if figure in major[0].figures}


def _failures(before: Run, after: Run, changes: Sequence[ProgramChange]) -> Iterator[Problem]:
    # A script may catch the error on purpose, as when it searches for a batch size.
    is_expected = bool(before.out_of_memory) and not (before.has_failed or after.has_failed)
    if after.out_of_memory and not is_expected:
        yield Problem("out-of-memory", detail=after.out_of_memory)
    elif after.has_failed:
        yield Problem("failed", detail=after.error)
    elif not after.out_of_memory:
        for each in changes:
            if each.after and not each.after.fits and (not each.before or each.before.fits):
                yield Problem("too-big", each.after.name)
        if after.hbm_limit_bytes is None and (
            before.peak_hbm_bytes <= after.chip_hbm_bytes < after.peak_hbm_bytes
        ):
            yield Problem("too-big")


def _gaps(before: Run, after: Run, changes: Sequence[ProgramChange]) -> Iterator[Problem]:
    """Yields what makes the later run look cheaper than it is."""
    yield from (Problem("left-out", name) for name in dict.fromkeys(after.left_out))
    step = steps.counter([each for each in before.programs if each in before.major])
    if not (after.has_failed or after.left_out):
        if step and not any(_stands_for(step, each) for each in changes):
            yield Problem("missing-step", step.name)
        elif not (after.programs or after.peak_hbm_bytes):
            yield Problem("nothing-ran")
    for each in changes:
        old, new = each.before, each.after
        if old and new and each.is_major:
            unpriced = [] if before.is_legacy else sorted(new.unpriced - old.unpriced)
            if new.unknown_loops > old.unknown_loops:
                unpriced.insert(0, "a loop of unknown length, counted once")
            yield from (Problem("unpriced", new.name, what) for what in unpriced)


def _stands_for(step: Program, change: ProgramChange) -> bool:
    """Returns whether a program of the later run is the baseline's step, or does what that did."""
    if (new := change.after) is None:
        return False
    if change.before is step:
        return bool(new.calls or not step.calls)
    return change.is_major and new.calls > 1 and 2 * new.state_bytes >= step.state_bytes
