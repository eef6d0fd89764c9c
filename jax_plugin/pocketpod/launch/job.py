"""Runs a Python program as several hosts, and again if it fails."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from pocketpod import config
from pocketpod.launch import output, process_tree
from pocketpod.launch.attempt import Attempt, Interruptions, Outcome
from pocketpod.launch.options import Options
from pocketpod.report import document, ending, files
from pocketpod.report.request import Request


def run(
    program: Sequence[str],
    environment: Mapping[str, str],
    options: Options,
    request: Request,
    settings: config.Settings,
) -> NoReturn:
    def work(lifeline: int) -> int:
        interruptions = Interruptions(lifeline)
        with tempfile.TemporaryDirectory(prefix="pocketpod-") as parts:
            variables = dataclasses.replace(request, parts=parts).as_variables()
            everything = {**_past_proxies(environment), **variables}
            outcome = _attempts(program, everything, options, interruptions, Path(parts))
            report, folder = _merged(Path(parts), outcome, options, request, settings)
        # The cause of a failure comes last, where it is seen.
        code = ending.conclude(report, folder, request, output.say)
        if outcome.code > 0:
            output.say(outcome.text)
        return outcome.code or code

    process_tree.supervise(work)


def _attempts(
    program: Sequence[str],
    environment: Mapping[str, str],
    options: Options,
    interruptions: Interruptions,
    parts: Path,
) -> Outcome:
    outcome = Attempt(options, options.kill, interruptions).run(program, environment)
    if outcome.code == 0 and options.kill:
        output.say(f"--fail-host {options.kill} killed nothing: that host ran fewer such programs.")
    for restart in range(1, options.restarts + 1):
        if outcome.code <= 0:
            break
        output.say(outcome.text)
        output.say(f"starting the job again (restart {restart} of {options.restarts})")
        files.remove_parts(parts)
        outcome = Attempt(options, None, interruptions).run(program, environment)
    return outcome


def _merged(
    folder: Path, outcome: Outcome, options: Options, request: Request, settings: config.Settings
) -> tuple[document.Document, Path | None]:
    """The last attempt's report, and where it is to go. The script may have named a place."""
    report, named = files.merge_parts(folder, document.empty(settings, request.command))
    report |= {"processes": options.hosts, "outcome": "finished", "error": None}
    if outcome.code:
        report |= {"outcome": "failed", "error": outcome.text or f"got signal {-outcome.code}"}
    return report, named or settings.report


def _past_proxies(environment: Mapping[str, str]) -> Mapping[str, str]:
    """gRPC would look for the coordinator through a proxy, loopback or not."""
    if not any(environment.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http")):
        return environment
    direct = environment.get("no_grpc_proxy") or environment.get("no_proxy")
    return {**environment, "no_grpc_proxy": ",".join(filter(None, (direct, "127.0.0.1")))}
