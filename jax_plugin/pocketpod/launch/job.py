"""Runs a Python program as several hosts, and again if it fails."""

import functools
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pocketpod.launch import family, output
from pocketpod.launch.attempt import Attempt, Interruptions
from pocketpod.launch.options import Options


def run(program: Sequence[str], environment: Mapping[str, str], options: Options) -> NoReturn:
    family.supervise(functools.partial(_attempts, program, _past_proxies(environment), options))


def _attempts(
    program: Sequence[str], environment: Mapping[str, str], options: Options, lifeline: int
) -> int:
    interruptions = Interruptions(lifeline)
    outcome = Attempt(options, options.kill, interruptions).run(program, environment)
    if outcome.code == 0 and options.kill:
        output.say(f"--fail-host {options.kill} killed nothing: that host ran fewer such programs.")
    for restart in range(1, options.restarts + 1):
        if outcome.code <= 0:
            break
        output.say(outcome.text)
        output.say(f"starting the job again (restart {restart} of {options.restarts})")
        outcome = Attempt(options, None, interruptions).run(program, environment)
    if outcome.code > 0:
        output.say(outcome.text)
    return outcome.code


def _past_proxies(environment: Mapping[str, str]) -> Mapping[str, str]:
    """gRPC would look for the coordinator through a proxy, loopback or not."""
    if not any(environment.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http")):
        return environment
    direct = environment.get("no_grpc_proxy") or environment.get("no_proxy")
    return {**environment, "no_grpc_proxy": ",".join(filter(None, (direct, "127.0.0.1")))}
