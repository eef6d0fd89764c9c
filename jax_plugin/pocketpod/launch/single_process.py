"""Runs a Python program as one process, with pocketpod selected."""

import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from pocketpod import config
from pocketpod.analysis.text import printable
from pocketpod.launch import output, process_tree, supervisor
from pocketpod.report import conclusion, document, files
from pocketpod.report.run_options import RunOptions


def environment_with(given: Mapping[str, object]) -> dict[str, str]:
    """Returns this process's environment, with pocketpod selected and the `given` settings."""
    variables = {config.SETTINGS[k].variable: str(v) for k, v in given.items() if v is not None}
    if os.environ.get("JAX_PLATFORMS", "").split(",")[0] != config.PLATFORM:
        variables["JAX_PLATFORMS"] = config.PLATFORM
    environment = {**os.environ, **variables}
    environment.pop("JAX_PLATFORM_NAME", None)  # This older variable overrides JAX_PLATFORMS.
    return environment


def run(
    program: Sequence[str],
    environment: Mapping[str, str],
    run_options: RunOptions,
    settings: config.Settings,
) -> NoReturn:
    """Runs `python program...`, and exits with its code, or with that of --fail-on if it succeeds.

    Only a parent can report on a process however it ends. If no report is wanted, this just execs.
    """

    def exec_python(parts: str | None = None) -> NoReturn:
        variables = dataclasses.replace(run_options, parts=parts, pid=os.getpid()).as_variables()
        os.execve(sys.executable, [sys.executable, *program], {**environment, **variables})

    if run_options.is_quiet and not run_options.fail_on and not settings.report:
        exec_python()
    with tempfile.TemporaryDirectory(prefix="pocketpod-") as parts:
        code = supervisor.run(lambda: exec_python(parts), program, Path(parts))
        report, folder = files.merge_parts(
            Path(parts), document.empty(settings, run_options.command)
        )
    if code < 0:
        report["error"] = report["error"] or f"died of signal {-code} ({signal.strsignal(-code)})"
    elif code > 0:
        report |= {"outcome": "failed", "error": report["error"] or f"exited with code {code}"}
    else:
        report |= {"outcome": "finished", "error": None}
    findings_code = conclusion.conclude(report, folder or settings.report, run_options, _log)
    process_tree.exit_as(code or findings_code)


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be closed, or a pipe without a reader.
        output.log(printable(text))
