"""Runs a command as several hosts, and restarts it if it fails."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from pocketpod.hosts.sharing import allow_many_files
from pocketpod.launch import ending, output, process_tree
from pocketpod.launch.attempt import Attempt, Outcome, StopRequests
from pocketpod.launch.command import Command
from pocketpod.launch.ending import Run
from pocketpod.launch.options import Options
from pocketpod.report import files


def run(run: Run, environment: Mapping[str, str], options: Options) -> NoReturn:
    # With several hosts, only they report, and the launcher's id keeps their children from it.
    pid = None if options.hosts == 1 and not run.command.is_script else os.getpid()

    def work(parent_pipe: int) -> int:
        stop_requests = StopRequests(parent_pipe)
        allow_many_files()
        with tempfile.TemporaryDirectory(prefix="pocketpod-") as scratch:
            variables = dataclasses.replace(run.options, parts=scratch, pid=pid).as_variables()
            variables = {**_bypass_proxies(environment), **variables}
            outcome = _run_with_restarts(
                run.command, variables, options, stop_requests, Path(scratch)
            )
            parts = ending.read_parts(Path(scratch))
        report = ending.report_of(run, parts, outcome.code, hosts=options.hosts)
        report["processes"] = options.hosts
        if outcome.code:  # A host's own error may only be the effect of another's.
            cause = outcome.message or f"got signal {-outcome.code}"
            report |= {"outcome": "failed", "error": cause}
        named = (Path(part.origin.folder) for part in parts if part.origin.folder)
        folder = next(named, run.settings.report)  # The script may have chosen its own.
        # The cause of a failure is printed last, where the user will see it.
        code = ending.conclude(run, report, folder, parts, outcome.code)
        if outcome.code > 0:
            output.log(outcome.message)
        return code

    process_tree.supervise(work)


def _run_with_restarts(
    command: Command,
    environment: Mapping[str, str],
    options: Options,
    stop_requests: StopRequests,
    parts: Path,
) -> Outcome:
    outcome = Attempt(options, options.fail_host, stop_requests).run(command, environment)
    if outcome.code == 0 and (fail_host := options.fail_host):
        output.log(f"--fail-host {fail_host} killed nothing: that host ran fewer such programs.")
    for restart in range(1, options.restarts + 1):
        if outcome.code <= 0:
            break
        output.log(outcome.message)
        output.log(f"starting the job again (restart {restart} of {options.restarts})")
        files.remove_parts(parts)
        outcome = Attempt(options, None, stop_requests).run(command, environment)
    return outcome


def _bypass_proxies(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Exempts 127.0.0.1 from proxies, which gRPC would otherwise use to reach the coordinator."""
    if not any(environment.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http")):
        return environment
    direct = environment.get("no_grpc_proxy") or environment.get("no_proxy")
    return {**environment, "no_grpc_proxy": ",".join(filter(None, (direct, "127.0.0.1")))}
