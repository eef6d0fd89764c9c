"""What one run, or one analysis, says about a candidate."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.planning.pods import Pod
from pocketpod.report.document import Document

Outcome = Literal["fits", "too-big", "failed"]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Every field is plain data. Sizes are one device's, and times are those of one step."""

    outcome: Outcome
    cause: str | None = None
    """Why the candidate does not fit, or has failed."""
    peak_hbm_bytes: int | None = None
    """The peak, or what was asked for if that was refused."""
    hbm_limit_bytes: int | None = None
    prefetch_bytes: int = 0
    """The part of the peak that the compiler would give up to fit."""
    argument_bytes: int = 0
    """The part of the peak that is the step's arguments."""
    step: str | None = None
    """The name of the program that was taken for the step."""
    is_repeated: bool | None = None
    """Whether a script has called the step in a loop."""
    expected_seconds: float | None = None
    step_seconds: Sequence[float] | None = None
    flops_utilization: float | None = None
    breakdown: Mapping[str, float] | None = None
    findings: Sequence[str] = ()
    """The codes of the findings."""
    caveats: Sequence[str] = ()
    """Reasons to doubt the step's time, each as the end of a sentence about the candidate."""
    report: str | None = None
    """The folder with the run's own report, within the plan's folder."""


def of_step(program: Document, pod: Pod, peak_bytes: int = 0) -> Measurement:
    """`program` is an analysis as plain data, and `peak_bytes` the peak of a run with it."""
    name, memory = program["name"], program["memory"]
    if program["pod"] != pod.title:
        return Measurement(
            "failed",
            f"{name} is for {program['pod']}, and not for {pod.title}. The code must use the "
            "devices that it is given, and choose no topology of its own.",
        )
    peak, limit = max(peak_bytes, memory["total_bytes"]), memory["limit_bytes"]
    if not program["fits"]:
        return too_big(name, peak, limit, memory["argument_bytes"])
    guesses = dict.fromkeys(it["what"] for it in program["unpriced"] if not it["is_assumption"])
    caveats = [f"the step's time leaves out or guesses {what}" for what in guesses]
    if program["devices"] < pod.devices:
        caveats.append("the step uses only a part of the pod")
    return Measurement(
        "fits",
        peak_hbm_bytes=peak,
        hbm_limit_bytes=limit,
        prefetch_bytes=memory["prefetch_bytes"],
        argument_bytes=memory["argument_bytes"],
        step=name,
        expected_seconds=program["expected_seconds"],
        step_seconds=program["step_seconds"],
        flops_utilization=program["flops_utilization"],
        breakdown=program["breakdown"],
        findings=[*dict.fromkeys(each["code"] for each in program["findings"])],
        caveats=caveats,
    )


def has_matrices(measured: Measurement) -> bool:
    return bool((parts := measured.breakdown) and parts["products"] + parts["kernels"])


def checked(measured: Measurement, others_step: str | None) -> Measurement:
    """Fails a run that has only set things up, if other runs have repeated a step with products.

    A script that catches its own error ends well, and its setup would pass for a very fast step.
    """
    if not others_step or measured.is_repeated is not False or has_matrices(measured):
        return measured
    cause = f"It ended before {others_step}, which other runs repeat. It may have caught an error."
    return Measurement("failed", cause, report=measured.report)


def too_big(what: str, needed_bytes: int, limit_bytes: int, argument_bytes: int = 0) -> Measurement:
    cause = f"{what} needs {format_bytes(needed_bytes)} of {format_bytes(limit_bytes)} of HBM"
    return Measurement("too-big", cause, needed_bytes, limit_bytes, argument_bytes=argument_bytes)


def raised(error: str, source: str) -> Measurement:
    """Returns the result of an exception at the user's line `source`, which may be empty."""
    head, *rest = error.split("\n")
    if head.startswith('File "') and rest:  # A SyntaxError has its place first, and its name last.
        head, source = rest.pop(), head.removeprefix('File "').replace('", line ', ":")
    where = f" (at {text.relative(source)})" if source else ""
    return Measurement("failed", "\n".join([head + where, *rest]))
