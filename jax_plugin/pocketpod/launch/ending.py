"""Ends a run: gathers its processes' parts of the report, prints the summary and judges it."""

import collections
import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from pocketpod import config
from pocketpod.analysis.text import printable
from pocketpod.launch import output
from pocketpod.launch.command import Command
from pocketpod.report import conclusion, document, files
from pocketpod.report.document import Document
from pocketpod.report.run_options import Origin, RunOptions


@dataclasses.dataclass(frozen=True)
class Part:
    report: Document
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Run:
    command: Command
    options: RunOptions
    settings: config.Settings

    def empty_report(self) -> Document:
        return document.empty(self.settings, self.options.command)


def read_parts(folder: Path) -> list[Part]:
    """Returns the parts in the order in which their processes first wrote them."""
    return [Part(each.pop("part"), Origin(**each)) for each in files.read_parts(folder)]


def report_of(
    run: Run, parts: Sequence[Part], code: int, running: Sequence[int] = (), *, hosts: int = 1
) -> Document:
    """Returns the report of these parts, with the outcome that the command's end implies.

    `code` and `running` are as for `conclude`. Several `hosts` share one pod.
    """
    if not parts:
        report = run.empty_report()
    else:
        report = document.merge([part.report for part in parts]) if hosts > 1 else _gather(parts)
    if code < 0:
        report["error"] = report["error"] or f"died of signal {-code} ({signal.strsignal(-code)})"
    elif code > 0:
        report |= {"outcome": "failed", "error": report["error"] or f"exited with code {code}"}
    elif not running and report["outcome"] != "failed":  # A shell may exit with 0 after a failure.
        report["outcome"] = "unfinished" if _cut_short(run, parts) else "finished"
    return report


def _gather(parts: Sequence[Part]) -> Document:
    """Returns one report for processes that may share a pod, or each have their own."""
    pods = collections.defaultdict(list)
    for index, part in enumerate(parts):
        pods[part.origin.job or index].append(part.report)
    return document.concatenate([document.merge(reports) for reports in pods.values()])


def _cut_short(run: Run, parts: Iterable[Part]) -> list[int]:
    """Returns the processes below the command that were killed, or still run.

    A process leaves a part for each exec, of which only the last one counts.
    """
    outcomes = {part.origin.pid: part.report["outcome"] for part in parts}
    unfinished = [pid for pid, outcome in outcomes.items() if outcome == "unfinished"]
    return [] if run.command.is_script else unfinished


def conclude(
    run: Run,
    report: Document,
    folder: Path | None,
    parts: Sequence[Part],
    code: int,
    running: Sequence[int] = (),
) -> int:
    """Returns the launcher's exit code.

    Args:
        run: what was run.
        report: the final report.
        folder: the folder to write it to, if any.
        parts: the parts that it was made of.
        code: the command's exit code, or minus the signal that it died of.
        running: the ids of the run's processes that have outlived the command.
    """
    origins = [part.origin for part in parts]
    has_used_pod = any(origin.has_used_pod for origin in origins)
    verdict = conclusion.conclude(report, folder, run.options, log)
    _report_to_outer_run(report, has_used_pod=has_used_pod)
    is_foreign = not (origins or run.command.is_in_our_environment)
    gap = None
    if running:
        gap = f"the command has left process {running[0]} running on the pod. Make it wait."
    elif killed := _cut_short(run, parts):
        gap = f"process {killed[0]} was killed while it used the pod, and the command went on."
    elif not has_used_pod:
        gap = f"nothing used the pod. {_why_unused(run.command, is_foreign=is_foreign)}"
    if gap and run.options.fail_on and code == 0:
        log(f"{run.options.fail_on_label} fails this run as unchecked, since {gap}")
        return verdict or 1
    is_surprising = running or (code == 0 and (has_used_pod or is_foreign))
    if gap and is_surprising and code >= 0 and not run.options.is_quiet:
        log(gap)
    return code or verdict


def log(text: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be closed, or a pipe without a reader.
        output.log(printable(text))


def _why_unused(command: Command, *, is_foreign: bool) -> str:
    if is_foreign:
        return (
            "The command has waited for no Python with JAX, or has chosen another platform, or its "
            f"Python needs pocketpod installed, as {sys.executable} has."
        )
    subprocesses = " Its subprocesses stand for other machines." if command.is_script else ""
    return f"The program used no device of JAX's, or chose another platform.{subprocesses}"


def _report_to_outer_run(report: Document, *, has_used_pod: bool) -> None:
    """Hands the report to the `pocketpod run` whose command has started this one, if any."""
    outer = RunOptions.joined(os.getpid())
    if outer and outer.parts:
        origin = Origin(os.getpid(), None, None, has_used_pod)
        name = f"{time.time_ns()}-{origin.pid}"
        part = report | {"command": outer.command}
        files.write_part(part, Path(outer.parts), name, **dataclasses.asdict(origin))
