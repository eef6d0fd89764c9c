"""Makes the dry run of a script for a candidate, and reads what came of it."""

import dataclasses
import json
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from pocketpod import config, file_guard, version
from pocketpod.planning import folders, measurement, outcome, resuming, values
from pocketpod.planning.measurement import Measurement
from pocketpod.planning.space import Point
from pocketpod.planning.sweep import Trial
from pocketpod.report.step import inputs
from pocketpod.report.step.observations import Observations, Request

_OUTPUT, _OBSERVATIONS, _INPUTS = "output.txt", "observations.jsonl", "inputs.jsonl"
# A result is used again only while the variables that begin like this have the same values.
_VARIABLES = ("JAX_", "XLA_", "LIBTPU_", "TPU_", "POCKETPOD_", "PYTHONPATH")
_TAIL_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Script:
    """The script of a plan, and all else that its candidates share."""

    words: Sequence[str]
    """What follows the flags of `pocketpod run`, with its placeholders."""
    flags: Sequence[str]
    """The flags of `pocketpod run` that the user has given, other than the pod's."""
    environment: Mapping[str, str]
    step_name: str | None
    time_limit: float
    searched: str | None
    folder: Path

    def command(self, point: Point) -> list[str]:
        """Returns the command that a user would type to dry-run the candidate."""
        pod = point.pod
        needs_slices = pod.slices > 1 or config.variable(config.SETTINGS["slices"].variable)
        slices = ["--slices", str(pod.slices)] if needs_slices else []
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
        for name in (_OBSERVATIONS, _INPUTS):
            (run.folder / name).touch()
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
        request = Request(str(self.folder / _OBSERVATIONS), self.script.step_name)
        listing = {inputs.VARIABLE: str(self.folder / _INPUTS)}
        return {**self.script.environment, **request.as_variables(), **listing}

    def observations(self) -> Observations:
        return Observations.read(self.folder / _OBSERVATIONS)

    def conclude(self, exit_code: int, *, has_timed_out: bool) -> Measurement:
        """Returns the run's result, and saves it for a later plan."""
        seen, path = self.observations(), self.folder / "report.json"
        opened = inputs.read(self.folder / _INPUTS)
        for name in (_OBSERVATIONS, _INPUTS):
            (self.folder / name).unlink()
        report = json.loads(path.read_bytes()) if path.exists() else None
        is_refused = report and report["out_of_memory"] and seen.needed_bytes
        if has_timed_out and not seen.has_stopped:
            result = outcome.of_timeout(report, self.script.time_limit, self.script.step_name)
        elif report and (seen.has_stopped or is_refused or report["outcome"] == "finished"):
            result = outcome.of_run(report, seen, self.point.pod, self.script.step_name)
        else:
            error = report and report["error"]
            result = measurement.raised(self._explained(error, exit_code), seen.error_source)
        if report:
            result = dataclasses.replace(result, report=str(self.relative_folder))
        if result.outcome != "failed":  # Whatever has made a run fail may have been mended since.
            words = values.fill(self.script.words, self.point.names)
            resuming.save(self.folder, result, self.start_ns, seen.modules, words, opened)
        return result

    def _explained(self, error: str | None, exit_code: int) -> str:
        """Returns the exception, or the last words of a script that has ended without one."""
        error = error or (
            f"exited with code {exit_code}" if exit_code else "Its Python was killed."
        )
        if error.startswith(("exited with", "SystemExit")) and (line := self._last_line()):
            return f"{line} ({error})"
        return error

    def _last_line(self) -> str:
        with self.output.open("rb") as file:
            file.seek(max(self.output.stat().st_size - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
        own = (line for line in reversed(lines) if line.strip() and "DRY RUN" not in line)
        return next(own, "").strip()
