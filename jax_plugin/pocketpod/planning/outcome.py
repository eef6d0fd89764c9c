"""Turns the report and the observations of a script's run into its measurement."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from pocketpod.analysis import text
from pocketpod.errors import did_you_mean
from pocketpod.planning import measurement
from pocketpod.planning.measurement import Measurement
from pocketpod.planning.pods import Pod
from pocketpod.report import figures
from pocketpod.report.document import Document
from pocketpod.report.step import loops
from pocketpod.report.step.observations import Observations

_NOTABLE_SHARE = 0.05
_MAX_NAMES = 6

_Calls = Sequence[tuple[Document, float]]
"""The programs of a step, each with how often the step calls it."""


def of_run(report: Document, seen: Observations, pod: Pod, step_name: str | None) -> Measurement:
    """Returns the measurement of a run that was stopped, has succeeded, or has no room."""
    if (ran_on := figures.pod_of(report)) != pod.title:
        cause = f"The script has chosen {ran_on} for itself. Take its own topology out of it."
        return Measurement("failed", cause)
    if report["out_of_memory"] and seen.needed_bytes:
        return _too_big(report, seen.needed_bytes)
    if report["left_out"]:  # That may have been the step.
        return Measurement("failed", f"The analysis of {report['left_out'][0]} has failed.")
    if not report["programs"]:
        return Measurement("failed", "It compiled no program for the pod.")
    if not (calls := _step_of(report["programs"], seen, step_name)):
        return _without_program(report, step_name or "")
    is_repeated = calls[0][0]["id"] in seen.step
    step = _added_up(calls) | {"name": seen.step_name} if is_repeated else calls[0][0]
    result = measurement.of_step(step, pod, report["peak_hbm_bytes"])
    if result.outcome != "fits":
        return result
    caveats = [*result.caveats]
    if is_repeated:
        caveats += _caveats(calls, seen, is_chosen=bool(step_name))
    else:
        how = "" if step_name else ", and was chosen for its size"
        caveats.append(f"the step was not repeated{how}")
    codes = dict.fromkeys(each["code"] for each in report["findings"])
    return dataclasses.replace(result, caveats=caveats, findings=[*codes], is_repeated=is_repeated)


def of_timeout(report: Document | None, seconds: float, step_name: str | None) -> Measurement:
    cause = f"It showed no step in the time limit, {text.format_seconds(seconds)}."
    if report and any(each["calls"] > 1 for each in report["programs"]):
        if step_name and not any(loops.is_named(each, step_name) for each in report["programs"]):
            return _without_program(report, step_name, f"{cause} ")
        return Measurement(
            "failed", f"{cause} Jit the step, or pick one of {_names(report)} with --step."
        )
    return Measurement("failed", f"{cause} If it needs longer, raise --timeout.")


def _without_program(report: Document, name: str, before: str = "") -> Measurement:
    advice = did_you_mean(name, (each["name"].removeprefix("jit_") for each in report["programs"]))
    cause = f"It has no program {name!r}, but has {_names(report)}."
    return Measurement("failed", before + cause + advice)


def _names(report: Document) -> str:
    names = dict.fromkeys(each["name"] for each in figures.by_cost(report["programs"]))
    return ", ".join([*names][:_MAX_NAMES])


def _too_big(report: Document, needed_bytes: int) -> Measurement:
    message = report["out_of_memory"]
    refused = [each for each in report["programs"] if message.startswith(f"{each['name']} ")]
    what = refused[-1]["name"] if refused else "With a new array, it"
    argument_bytes = refused[-1]["memory"]["argument_bytes"] if refused else 0
    return measurement.too_big(what, needed_bytes, report["hbm_limit_bytes"], argument_bytes)


def _step_of(programs: Sequence[Document], seen: Observations, name: str | None) -> _Calls:
    """A run that has ended by itself may have repeated nothing, or only something small."""
    repeated = [(each, seen.step[each["id"]]) for each in programs if each["id"] in seen.step]
    if repeated and (seen.has_stopped or any(loops.matrix_seconds(it) for it, _ in repeated)):
        return repeated
    if not (eligible := [each for each in programs if not name or loops.is_named(each, name)]):
        return []
    largest = max(eligible, key=lambda each: (loops.matrix_seconds(each), each["expected_seconds"]))
    looped = sum(each["expected_seconds"] * each["calls"] for each, _ in repeated)
    if repeated and (not loops.matrix_seconds(largest) or looped > largest["expected_seconds"]):
        return repeated
    return [(largest, 1)]


def _added_up(calls: _Calls) -> Document:
    """Returns the calls of a step as if they were one program."""
    if len(calls) == calls[0][1] == 1:
        return calls[0][0]

    def total(figure: Callable[[Document], float]) -> float:
        return sum(figure(each) * count for each, count in calls)

    seconds = total(lambda it: it["expected_seconds"])
    fullest = max((each for each, _ in calls), key=lambda each: each["memory"]["total_bytes"])
    return fullest | {
        "devices": max(each["devices"] for each, _ in calls),
        "expected_seconds": seconds,
        "step_seconds": [
            total(lambda it: it["step_seconds"][0]),
            total(lambda it: it["step_seconds"][1]),
        ],
        "flops_utilization": total(lambda it: it["flops_utilization"] * it["expected_seconds"])
        / seconds,
        "breakdown": {
            part: sum(each["breakdown"][part] * count for each, count in calls)
            for part in fullest["breakdown"]
        },
        "unpriced": [it for each, _ in calls for it in each["unpriced"]],
    }


def _caveats(calls: _Calls, seen: Observations, *, is_chosen: bool) -> Iterator[str]:
    """Yields the reasons to doubt the time of a step that was repeated."""
    programs = [each for each, _ in calls]
    if not is_chosen and not any(map(loops.matrix_seconds, programs)):
        yield "the step has no products, so it may only prepare data"
    elif not is_chosen and not seen.updates_state:
        yield "the step updates no state, so it may be an evaluation that comes before training"
    least = _NOTABLE_SHARE * sum(each["expected_seconds"] * count for each, count in calls)
    for name, seconds in seen.others.items():
        if seconds >= least:
            yield f"the time of {text.shortened(name)} between steps is not counted"
