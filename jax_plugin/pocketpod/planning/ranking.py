"""Ranks the results of a sweep, and says what a reader should know about them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from pocketpod.planning.candidate import Candidate
from pocketpod.planning.scoring import Work, parse_prices
from pocketpod.planning.space import Point, Space
from pocketpod.planning.sweep import Combination, Sweep

_OUTCOMES = ("fits", "too-big", "failed")
_MAX_RANKS = 8
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The candidates that are done, the best first, and how they were scored."""

    candidates: Sequence[Candidate]
    searched: str | None
    work: str | None
    """The work of a step as the user gave it, or None if each step counts as one."""
    notes: Sequence[str]
    unfinished: int
    """The number of combinations that have no result, because the plan was interrupted."""


@dataclasses.dataclass(frozen=True)
class Ranker:
    work: Work
    work_text: str | None
    prices: Mapping[str, float]
    command: Callable[[Point], Sequence[str] | None] = lambda _: None
    step_advice: str = ""
    """A sentence that follows the name of the step, and says how to choose another."""

    @classmethod
    def of(
        cls, space: Space, work: str | float | None, price: str | float | Mapping[str, float] | None
    ) -> Self:
        """Reads the work and the prices as a user gives them, or raises SettingError."""
        return cls(
            Work.parse(1 if work is None else work, space),
            None if work is None else str(work).strip(),
            {} if price is None else parse_prices(price, space),
        )

    def rank(self, sweep: Sweep) -> Ranking:
        rows = [(self._candidate(each, each.search.answer), each) for each in sweep.finished()]
        rows.sort(key=lambda row: _order(row[0]))
        candidates = [*_marked([candidate for candidate, _ in rows])]
        notes = [*_about_steps(candidates, self.step_advice), *_about_closeness(candidates)]
        notes += _about_twins(candidates)
        notes += _grouped([each.caveats for each in candidates])
        if searched := sweep.space.searched:
            notes += _grouped([[*self._about_search(*row)] for row in rows])
            if not self.work.counts(searched):
                notes.append(
                    f"The work does not count {searched}, so a larger one ranks as a slower step. "
                    f"If it is more work, give the work as a product with {searched}."
                )
        unfinished = len(sweep.combinations) - len(rows)
        return Ranking(candidates, searched, self.work_text, notes, unfinished)

    def _candidate(self, combination: Combination, value: int) -> Candidate:
        tried, point = combination.search.tried, combination.point_at(value)
        pod, seconds = point.pod, tried[value].expected_seconds
        price = self.prices.get(pod.chip)
        rate = self.work.of(point) / seconds if seconds else None
        per_chip_hour = rate and rate * 3600 / pod.chips
        return Candidate(
            **vars(tried[value]),
            topology=pod.topology,
            slices=pod.slices,
            chips=pod.chips,
            devices=pod.devices,
            values=point.values,
            work_per_second=rate,
            work_per_chip_hour=per_chip_hour,
            cost_per_hour=price and price * pod.chips,
            cost_per_work=price / per_chip_hour if price and per_chip_hour else None,
            tried={k: tried[k].outcome for k in sorted(tried)} if combination.searched else {},
            command=self.command(point),
        )

    def _about_search(self, row: Candidate, combination: Combination) -> Iterator[str]:
        name, search = combination.searched, combination.search
        if name is None or search.largest is None or row.work_per_second is None:
            return
        if (above := search.bound) is None:
            yield f"{name} is at the end of its range, and more may fit"
        elif search.tried[above].outcome == "failed":
            yield f"{name}={above} has failed with: {one_line(search.tried[above].cause)}"
        if self.work.counts(name):
            rates = {v: self._candidate(combination, v).work_per_second or 0 for v in search.tried}
            fastest = max(rates, key=rates.__getitem__)
            if (gain := rates[fastest] / row.work_per_second - 1) >= 0.01:
                yield f"{name}={fastest} does {gain:.0%} more work a second than the largest"


def cost_of(candidate: Candidate) -> float:
    """Returns what a unit of work costs, in chip-hours if there is no price."""
    return candidate.cost_per_work or 1 / (candidate.work_per_chip_hour or math.nan)


def margin_of(candidate: Candidate) -> float:
    """Returns the factor by which a real step may be slower than its estimate."""
    assert candidate.step_seconds
    assert candidate.expected_seconds
    return candidate.step_seconds[1] / candidate.expected_seconds


def are_close(faster: Candidate, slower: Candidate) -> bool:
    """Returns whether the model's error could swap the two."""
    if not (faster.work_per_second and slower.work_per_second):
        return False
    return faster.work_per_second < margin_of(faster) * slower.work_per_second


def one_line(cause: str | None) -> str:
    line = (cause or "").partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:197]}..."


def _order(each: Candidate) -> tuple[float, ...]:
    if each.work_per_second:
        return 0, -each.work_per_second, cost_of(each)
    excess = (each.peak_hbm_bytes or math.inf) / (each.hbm_limit_bytes or 1)
    return _OUTCOMES.index(each.outcome), excess


def _marked(ranked: Sequence[Candidate]) -> Iterator[Candidate]:
    """Marks those for which no faster one is as cheap, and no cheaper one is as fast."""
    lowest = math.inf
    for rate, group in itertools.groupby(ranked, key=lambda each: each.work_per_second):
        tied = [*group]
        cheapest = cost_of(tied[0])
        for each in tied:
            is_efficient = bool(rate) and cost_of(each) == cheapest < lowest * (1 - _ROUNDING)
            yield dataclasses.replace(each, is_efficient=is_efficient)
        lowest = min(lowest, cheapest)


def _about_steps(ranked: Sequence[Candidate], advice: str) -> Iterator[str]:
    steps = [each.step for each in ranked if each.step]
    if len({*steps}) == 1:
        yield f"The step is {steps[0]}. {advice}".rstrip()
    elif steps:
        yield f"The rows have different steps. {advice}".rstrip()
        yield from _grouped([[f"the step is {name}"] for name in steps])
    if ranked and ranked[0].findings:
        yield f"The winner has findings: {', '.join(ranked[0].findings)}."


def _about_closeness(ranked: Sequence[Candidate]) -> Iterator[str]:
    rivals = [rank for rank, each in enumerate(ranked[1:], 2) if are_close(ranked[0], each)]
    if rivals:
        yield (
            f"{_rows(rivals).capitalize()} {'are' if rivals[1:] else 'is'} closer to the winner "
            f"than the model's error of {margin_of(ranked[0]) - 1:.0%}, and may win on the pod."
        )


def _about_twins(ranked: Sequence[Candidate]) -> Iterator[str]:
    """Values have no effect if the step is a warm-up, or is restored from another run's files."""
    ranks: dict[object, list[int]] = {}
    for rank, each in enumerate(ranked, 1):
        if each.expected_seconds:
            step = each.pod, each.step, each.expected_seconds, each.argument_bytes
            ranks.setdefault(step, []).append(rank)
    if twins := next((rows for rows in ranks.values() if rows[1:]), None):
        yield f"In {_rows(twins)}, the step costs exactly the same, so values may not reach it."


def _grouped(remarks: Sequence[Sequence[str]]) -> list[str]:
    """Takes each row's remarks, and returns a sentence for each remark, which names its rows."""
    ranks: dict[str, list[int]] = {}
    for rank, of_row in enumerate(remarks, 1):
        for remark in of_row:
            ranks.setdefault(remark, []).append(rank)
    return [f"In {_rows(rows)}, {remark.removesuffix('.')}." for remark, rows in ranks.items()]


def _rows(ranks: Sequence[int]) -> str:
    """Returns words such as "row 2" or "rows 2 to 5 and 9"."""
    spans: list[str] = []
    for _, run in itertools.groupby(enumerate(ranks), key=lambda each: each[1] - each[0]):
        rows = [str(rank) for _, rank in run]
        spans += [f"{rows[0]} to {rows[-1]}"] if len(rows) > 2 else rows
    if len(spans) > _MAX_RANKS:
        spans[_MAX_RANKS - 1 :] = ["more"]
    listed = " and ".join(filter(None, [", ".join(spans[:-1]), spans[-1]]))
    return f"row{'s' * (len(ranks) > 1)} {listed}"
