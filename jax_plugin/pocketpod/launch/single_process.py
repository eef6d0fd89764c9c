"""Runs a command once, with pocketpod selected."""

import dataclasses
import os
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from pocketpod import config
from pocketpod.hosts.control_channel import HOST_VARIABLE
from pocketpod.launch import ending, process_tree, supervisor
from pocketpod.launch.command import CANNOT_EXECUTE
from pocketpod.launch.ending import Run
from pocketpod.report import conclusion
from pocketpod.report.run_options import RunOptions

# A shell dies of a signal at once, while its Python may still be running its exit handlers.
_GRACE_SECONDS = 5.0


def environment_with(given: Mapping[str, object]) -> dict[str, str]:
    """Returns this process's environment, with pocketpod selected and the `given` settings."""
    variables = {config.SETTINGS[k].variable: str(v) for k, v in given.items() if v is not None}
    if os.environ.get("JAX_PLATFORMS", "").split(",")[0] != config.PLATFORM:
        variables["JAX_PLATFORMS"] = config.PLATFORM
    environment = {**os.environ, **variables}
    environment.pop("JAX_PLATFORM_NAME", None)  # This older variable overrides JAX_PLATFORMS.
    withheld = (*config.RUN_VARIABLES.values(), HOST_VARIABLE)
    return {name: value for name, value in environment.items() if name not in withheld}


def run(run: Run, environment: Mapping[str, str]) -> NoReturn:
    """Runs the command, and exits with its code, or with that of --fail-on if it succeeds.

    Only a parent can report on a process however it ends. If no report is wanted, this just execs.
    """
    command, options = run.command, run.options

    def execute(parts: str | None = None) -> NoReturn:
        pid = os.getpid() if command.is_script else None
        variables = dataclasses.replace(options, parts=parts, pid=pid).as_variables()
        # Python ignores these signals, and exec keeps that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(command.argv[0], [*command.argv], {**environment, **variables})
        except OSError as error:
            ending.log(f"{command.argv[0]!r} cannot be started: {error.strerror}.")
            os._exit(CANNOT_EXECUTE)

    outer = RunOptions.joined(os.getpid())
    is_wanted = options.fail_on or run.settings.report or (outer and outer.parts)
    if command.python and options.is_quiet and not is_wanted:
        execute()
    with tempfile.TemporaryDirectory(prefix="pocketpod-", ignore_cleanup_errors=True) as scratch:
        code = supervisor.run(lambda: execute(scratch), command, Path(scratch))
        parts = ending.read_parts(Path(scratch))
        pids = {part.origin.pid for part in parts if part.report["outcome"] == "unfinished"}
        running = process_tree.wait_for(pids, _GRACE_SECONDS)
        parts = ending.read_parts(Path(scratch))
    named = dict.fromkeys(Path(part.origin.folder) for part in parts if part.origin.folder)
    folder = run.settings.report or (next(iter(named)) if len(named) == 1 else None)
    has_failed_write = False
    for own in named.keys() - {folder}:  # A process may have named a folder for itself.
        theirs = [part for part in parts if part.origin.folder == str(own)]
        report = ending.report_of(run, theirs, code, running)
        has_failed_write |= not conclusion.write(report, own, ending.log)
    report = ending.report_of(run, parts, code, running)
    code = ending.conclude(run, report, folder, parts, code, running)
    process_tree.exit_as(code or int(has_failed_write))
