"""Describes a run by what a comparison needs of it, whichever release wrote its report."""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence

from pocketpod.analysis.findings import Finding


class Figure(enum.StrEnum):
    """A cost on one device. Its value is its key in the JSON output."""

    TIME = "seconds"
    FLOPS = "flops"
    HBM = "hbm_bytes"
    TRAFFIC = "traffic_bytes"
    BETWEEN_SLICES = "traffic_between_slices_bytes"


ADDITIVE = (Figure.TIME, Figure.TRAFFIC, Figure.BETWEEN_SLICES)
"""The figures that add up over a run's calls."""

NEGLIGIBLE_BYTES = 64 << 10
# A program with less than all of these is small. Even a sum of scalars may wait 0.3 ms for a slice.
_LARGE = {Figure.TIME: 10e-3, Figure.HBM: 1 << 20, Figure.TRAFFIC: NEGLIGIBLE_BYTES}
_NEGLIGIBLE = {
    Figure.TIME: 100e-6,
    Figure.TRAFFIC: NEGLIGIBLE_BYTES,
    Figure.BETWEEN_SLICES: NEGLIGIBLE_BYTES,
}
_MIN_SHARE = 0.01
_ANONYMOUS = ("jit__lambda", "jit__unnamed_function")
# In a scaled-down model, a program is like the step if it has this share of a figure of which
# the step has at least this much.
_PEER_SHARE, _PEER_FLOORS = 0.25, {Figure.TRAFFIC: 1 << 10, Figure.FLOPS: 1 << 14}


@dataclasses.dataclass(eq=False)
class Line:
    """What one source line, or one array that no line makes, costs in one call of a program."""

    source: str
    name: str
    """The name of such an argument or output, or an empty string for a source line."""
    parts: dict[tuple[Figure, str], float] = dataclasses.field(default_factory=dict)
    """The costs by figure and by cause, such as "all-gather over fsdp"."""
    traits: set[str] = dataclasses.field(default_factory=set)
    """The scopes, ops and collectives by which the line is recognized after it moves."""
    arrays: set[str] = dataclasses.field(default_factory=set)
    """The types of its arrays. They say less than its traits, since they follow the batch size."""

    def cost(self, figure: Figure) -> float:
        return sum(value for (each, _), value in self.parts.items() if each is figure)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    name: str
    pod: str
    source: str
    calls: int
    fits: bool
    costs: Mapping[Figure, float]
    """The costs of one call."""
    traffic_by_kind: Mapping[str, float]
    """The payloads. In the figures of traffic, that of an all-reduce counts twice."""
    prefetch_bytes: float
    argument_bytes: float
    state_bytes: float
    """The smaller of its arguments and its outputs, which bounds the state that it updates."""
    work: float
    """The seconds that arithmetic, memory and network would take in turn. It leaves out the
    launch, which is all that an eager op on scalars costs, and reports of every release have it."""
    arguments: Mapping[str, str]
    """The type of each argument that is among the largest buffers, by its name."""
    splits: Mapping[tuple[str, str], bool]
    """Whether each of the largest arguments and outputs is sharded, by its name and its type."""
    lines: Sequence[Line]
    cutoffs: Mapping[Figure, float]
    """The most that a line which the report does not list may cost."""
    has_kernels: bool
    unknown_loops: int
    unpriced: frozenset[str]
    """The kinds of work, besides those loops, that the estimate of time leaves out."""

    @property
    def counted_calls(self) -> int:
        """A program that was compiled and never run counts once."""
        return self.calls or 1

    def has_name_of(self, other: "Program") -> bool:
        """Returns whether both have the name of one function. A lambda's name tells nothing."""
        return self is other or (self.name == other.name and self.name not in _ANONYMOUS)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    pod: str
    has_failed: bool
    error: str
    out_of_memory: str
    peak_hbm_bytes: float
    hbm_limit_bytes: float | None
    chip_hbm_bytes: float
    is_legacy: bool
    """Whether the report is from pocketpod 0.1, whose times were bounds at peak rates."""
    release: str
    """The version of pocketpod that made the report, or an empty string if it does not say."""
    programs: Sequence[Program]
    left_out: Sequence[str]
    findings: Sequence[Finding]

    @functools.cached_property
    def step(self) -> Program | None:
        """The costliest program that is called repeatedly, or else the costliest of all."""
        least = _MIN_SHARE * sum(map(total_work, self.programs))
        repeated = [p for p in self.programs if p.calls > 1 and total_work(p) >= least]
        return max(repeated or self.programs, key=total_work, default=None)

    @functools.cached_property
    def major(self) -> frozenset[Program]:
        """The programs that are worth judging: the step and its likes, and the large ones."""
        if not self.step:
            return frozenset()
        major = {self.step, *(each for each in self.programs if self.is_like_step(each))}
        fullest = max(self.programs, key=lambda each: each.costs[Figure.HBM])
        if is_large(fullest):
            major.add(fullest)
        for figure in ADDITIVE:
            major.update(self._with_share_of(figure))
        return frozenset(each for each in major if not _initializes(each, self.step))

    def is_like_step(self, program: Program) -> bool:
        """Returns whether a call does about as much as one of the step, however little that is."""
        step = self.step
        return step is not None and any(
            step.costs[figure] >= floor
            and program.costs[figure] >= _PEER_SHARE * step.costs[figure]
            for figure, floor in _PEER_FLOORS.items()
        )

    def _with_share_of(self, figure: Figure) -> list[Program]:
        """Returns the programs that have a share of the whole run, or of the costliest call."""
        of_run = sum(each.costs[figure] * each.counted_calls for each in self.programs)
        of_call = max(each.costs[figure] for each in self.programs)
        return [
            each
            for each in self.programs
            if is_large(each)
            and each.costs[figure] >= _NEGLIGIBLE[figure]
            and each.costs[figure] >= _MIN_SHARE * min(of_call, of_run / each.counted_calls)
        ]


def _initializes(program: Program, step: Program) -> bool:
    """Returns whether a program makes arrays from next to nothing, outside the step's loop."""
    takes_nothing = program.argument_bytes <= NEGLIGIBLE_BYTES < step.argument_bytes
    return takes_nothing and 0 < program.calls < step.calls


def total_work(program: Program) -> float:
    return program.work * program.counted_calls


def is_large(program: Program) -> bool:
    """Returns whether any cost of a call is more than an eager op on small arrays has."""
    return any(program.costs[figure] >= least for figure, least in _LARGE.items())
