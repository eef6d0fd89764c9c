"""Makes the dry run of a script for a candidate, and reads what came of it."""

import dataclasses
import json
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from pocketpod import file_guard, version
from pocketpod.analysis import text
from pocketpod.planning import folders, measurement, resuming, values
from pocketpod.planning.measurement import Measurement
from pocketpod.planning.pods import Pod
from pocketpod.planning.space import Point
from pocketpod.planning.sweep import Trial
from pocketpod.report import figures, step
from pocketpod.report.document import Document

_OUTPUT, _OBSERVATIONS = "output.txt", "observations.jsonl"
# A result is used again only while the variables that begin like this have the same values.
_VARIABLES = ("JAX_", "XLA_", "LIBTPU_", "TPU_", "POCKETPOD_", "PYTHONPATH")
_NOTABLE_SHARE = 0.05
_TAIL_BYTES, _MAX_NAMES = 4096, 8


@dataclasses.dataclass(frozen=True)
class Script:
    """The script of a plan, and all else that its candidates share."""

    words: Sequence[str]
    """What follows the flags of `pocketpod run`, with its placeholders."""
    flags: Sequence[str]
    """The flags of `pocketpod run` that the user has given, other than the pod's."""
    environment: Mapping[str, str]
    step_name: str | None
    searched: str | None
    folder: Path

    def command(self, point: Point) -> list[str]:
        """Returns the command that a user would type to dry-run the candidate."""
        pod = point.pod
        slices = ["--slices", str(pod.slices)] if pod.slices > 1 else []
        flags = "--topology", pod.topology, *slices, "--mode", "dry", *self.flags
        return ["pocketpod", "run", *flags, *values.fill(self.words, point.names)]

    def known(self, point: Point) -> dict[int, Measurement]:
        """Returns the results of a combination that an earlier plan has left in the folder."""
        folder = self.folder / self._folder_of(point)
        runs = {0: folder}
        if self.searched:
            runs = {int(it.name): it for it in folder.glob("*") if it.name.lstrip("-").isdecimal()}
        return {value: result for value, run in runs.items() if (result := resuming.load(run))}

    def prepare(self, trial: Trial) -> "Run":
        """Returns the run for a trial, with an empty folder."""
        combination = self._folder_of(trial.combination.point)
        run = Run(self, trial.point, folders.of_run(combination, trial.value, self.searched))
        with file_guard.suspended():
            shutil.rmtree(run.folder, ignore_errors=True)
        run.folder.mkdir(parents=True)
        (run.folder / _OBSERVATIONS).touch()
        return run

    def _folder_of(self, point: Point) -> PurePath:
        command = self.command(point.with_value(self.searched, "{}") if self.searched else point)
        variables = sorted(it for it in self.environment.items() if it[0].startswith(_VARIABLES))
        identity = command, variables, self.step_name, os.getcwd(), sys.executable, version.build()
        return folders.of_combination(point, json.dumps(identity))


@dataclasses.dataclass(frozen=True)
class Run:
    script: Script
    point: Point
    relative_folder: PurePath
    start_ns: int = dataclasses.field(default_factory=time.time_ns)

    @property
    def folder(self) -> Path:
        return self.script.folder / self.relative_folder

    @property
    def output(self) -> Path:
        return self.folder / _OUTPUT

    @property
    def command(self) -> list[str]:
        _, _, *rest = self.script.command(self.point)
        return [sys.executable, "-m", "pocketpod", "run", "-q", f"--report={self.folder}", *rest]

    @property
    def environment(self) -> dict[str, str]:
        asked = step.variables(self.folder / _OBSERVATIONS, self.script.step_name)
        return {**self.script.environment, **asked}

    def observations(self) -> step.Observations:
        return step.Observations.read(self.folder / _OBSERVATIONS)

    def conclude(self, exit_code: int, time_limit: float | None) -> Measurement:
        """Returns the run's result, and saves it. `time_limit` is given if it has ended the run."""
        seen = self.observations()
        (self.folder / _OBSERVATIONS).unlink()
        report = self.folder / "report.json"
        if time_limit and not seen.has_stopped:
            limit = text.format_seconds(time_limit)
            result = Measurement(
                "failed", f"It showed no repeated step in the time limit, {limit}."
            )
        elif report.exists():
            result = self._measure(json.loads(report.read_bytes()), seen, exit_code)
        else:
            result = Measurement("failed", self._last_line() or f"exited with code {exit_code}")
        if report.exists():
            result = dataclasses.replace(result, report=str(self.relative_folder))
        # A time limit or a signal may have had nothing to do with the candidate.
        if seen.modules and (seen.has_stopped or (exit_code >= 0 and not time_limit)):
            words = values.fill(self.script.words, self.point.names)
            resuming.save(self.folder, result, self.start_ns, seen.modules, words)
        return result

    def _measure(self, report: Document, seen: step.Observations, exit_code: int) -> Measurement:
        pod, programs, name = self.point.pod, report["programs"], self.script.step_name
        if (ran_on := figures.pod_of(report)) != pod.title:
            cause = f"The script has chosen {ran_on} for itself. Take its own topology out of it."
            return Measurement("failed", cause)
        if report["out_of_memory"] and seen.needed_bytes:
            return _too_big(report, seen.needed_bytes)
        if exit_code and not seen.has_stopped:
            return measurement.raised(self._error(report, exit_code), seen.error_source)
        program = step.choose(programs, seen, name)
        if report["left_out"] and not (program and seen.has_stopped):
            return Measurement("failed", f"The analysis of {report['left_out'][0]} has failed.")
        if program is None:
            names = [*dict.fromkeys(each["name"] for each in figures.by_cost(programs))]
            cause = f"It has no program {name!r}, but has {', '.join(names[:_MAX_NAMES])}."
            return Measurement("failed", cause if names else "It compiled no program for the pod.")
        return _with_step(program, report, seen, pod)

    def _error(self, report: Document, exit_code: int) -> str:
        """Returns the exception, or the last words of a script that has ended without one."""
        error: str = report["error"] or f"exited with code {exit_code}"
        if error.startswith(("exited with", "SystemExit")) and (line := self._last_line()):
            return f"{line} ({error})"
        return error

    def _last_line(self) -> str:
        with self.output.open("rb") as file:
            file.seek(max(self.output.stat().st_size - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
        own = (line for line in reversed(lines) if line.strip() and "DRY RUN" not in line)
        return next(own, "").strip()


def _too_big(report: Document, needed_bytes: int) -> Measurement:
    message = report["out_of_memory"]
    refused = [each for each in report["programs"] if message.startswith(f"{each['name']} ")]
    what = refused[-1]["name"] if refused else "With a new array, it"
    argument_bytes = refused[-1]["memory"]["argument_bytes"] if refused else 0
    return measurement.too_big(what, needed_bytes, report["hbm_limit_bytes"], argument_bytes)


def _with_step(
    program: Document, report: Document, seen: step.Observations, pod: Pod
) -> Measurement:
    result = measurement.of_step(program, pod, report["peak_hbm_bytes"])
    if result.outcome != "fits":
        return result
    caveats = [*result.caveats]
    if program["calls"] < 2:
        caveats.append("the step was not repeated, and was chosen for its size")
    if program["id"] == seen.step:
        least = _NOTABLE_SHARE * program["expected_seconds"]
        caveats += [
            f"{text.shortened(name)} also runs between two steps, and its time is not counted"
            for name, seconds in seen.others.items()
            if seconds >= least
        ]
    codes = dict.fromkeys(each["code"] for each in report["findings"])
    return dataclasses.replace(result, caveats=caveats, findings=[*codes])
