"""Defines a row of a plan."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from pocketpod.planning import pods
from pocketpod.planning.measurement import Measurement


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate(Measurement):
    """A pod and a value for each name, and what a step would take there.

    The figures about time and work are None unless the `outcome` is "fits".

    Attributes:
        topology, slices, chips, devices: the pod, with its slice under the name that was given.
        values: the value of each name. A mesh is given as the size of each of its axes.
        outcome, cause: "fits", "too-big" or "failed", and for the last two the reason.
        peak_hbm_bytes, hbm_limit_bytes: what a device needs, if that is known, and what it has.
        prefetch_bytes, argument_bytes: those parts of the step's `Memory`.
        step, is_repeated: the name of what was taken for the step, and whether a script has
            called it in a loop.
        expected_seconds, step_seconds, flops_utilization, breakdown: as in its `Analysis`.
        work_per_second, work_per_chip_hour: the rate of work, in all and for each chip.
        cost_per_hour, cost_per_work: the cost of the pod and of one unit of work, given a price.
        is_efficient: whether no other candidate beats it in both speed and cost.
        findings, caveats: the codes of the findings, and reasons to doubt the step's time.
        tried: the outcome of each value that the search for the largest has tried.
        command: the command that dry-runs it, in a plan for a script.
        report: the folder of its report, within the plan's folder, if the plan has one.
    """

    topology: str
    slices: int
    chips: int
    devices: int
    values: Mapping[str, Any]
    work_per_second: float | None = None
    work_per_chip_hour: float | None = None
    cost_per_hour: float | None = None
    cost_per_work: float | None = None
    is_efficient: bool = False
    tried: Mapping[int, str] = dataclasses.field(default_factory=dict)
    command: Sequence[str] | None = None

    @property
    def pod(self) -> str:
        return pods.label_of(self.topology, self.slices)

    @property
    def label(self) -> str:
        """The pod and the values in a few words, such as "v6e-256 tp=4 batch=8"."""
        return " ".join([self.pod, *(f"{k}={as_text(v)}" for k, v in self.values.items())])

    def to_dict(self) -> dict[str, Any]:
        """Returns the candidate as plain data for JSON, in which a value may have become text."""
        return {
            **dict.fromkeys(("topology", "slices", "values")),
            **vars(self),
            "values": {name: _as_json(value) for name, value in self.values.items()},
            "tried": [{"value": k, "outcome": v} for k, v in self.tried.items()],
        }


def as_text(value: object) -> str:
    """Returns a value as a table shows it, which for a function or a class is its name."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{as_text(each)}" for key, each in value.items())
    return str(getattr(value, "__name__", value))


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return (
        float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else as_text(value)
    )
