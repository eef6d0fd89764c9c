"""The command `pocketpod plan`."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pocketpod import config, file_guard
from pocketpod.cli.parser import add_program, add_settings
from pocketpod.config import SettingError
from pocketpod.errors import did_you_mean
from pocketpod.launch import command, ending, process_tree

if TYPE_CHECKING:
    from pocketpod.planning.space import Space

# These settings are the same for every candidate, and are passed on to its run.
_SHARED = ("hbm", "dry_limit", "dry_reads", "dry_overwrite", "as_host", "pose_as_tpu")


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    plan = commands.add_parser(
        "plan",
        help="find the best pod and settings for a script",
        usage="pocketpod plan [options] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]",
        description="Dry-runs a script for each pod and each combination of values, and ranks them "
        "by the work that they would do a second. Each {NAME} in its arguments is filled in.",
        allow_abbrev=False,
    )
    plan.set_defaults(command=_plan, parser=plan)
    for flag, metavar, text in (
        ("--topology", "NAME,...", "the slices to try, such as v5p-128,v6e-16..256"),
        ("--slices", "N,...", "the numbers of slices to try (default: 1)"),
        ("--vary", "NAME=A,B", "the values to try for {NAME}"),
        ("--largest", "NAME=A..B", "find the largest {NAME} that fits; A..B:STEP takes steps"),
        ("--price", "CHIP=P,...", "what a chip costs for an hour, such as v5e=1.2,v6e=2.7"),
    ):
        plan.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    plan.add_argument("--work", metavar="PRODUCT", help="a step's work, such as batch*devices*8192")
    plan.add_argument("--step", metavar="NAME", help="the jitted function that is the step")
    plan.add_argument("--report", metavar="DIR", help="a folder for the page, from which to resume")
    plan.add_argument("--json", action="store_true", help="print JSON in place of the table")
    plan.add_argument(
        "-j", "--jobs", metavar="N", help="the most runs at once (default: one for each core)"
    )
    plan.add_argument(
        "--timeout", default="10m", metavar="TIME", help="each run's time limit (default: 10m)"
    )
    plan.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    # A plan is always dry, but people copy this flag from their run's command.
    plan.add_argument("--mode", choices=["dry"], help=argparse.SUPPRESS)
    shared = plan.add_argument_group("the settings of every run")
    add_settings(shared, _SHARED, hbm="each device's memory (default: the chip's)")
    add_program(plan)


def _plan(arguments: argparse.Namespace) -> None:
    from pocketpod.planning import result, script_plan
    from pocketpod.planning.ranking import Ranker

    space = _space(arguments)
    words = _words(arguments, space)
    ranker = Ranker.of(space, arguments.work, ",".join(arguments.price) or None)
    jobs, time_limit = _jobs(arguments.jobs), config.parse_duration(arguments.timeout, "--timeout")
    given = {name: getattr(arguments, name) for name in _SHARED}
    settings = _settings(given, space)
    report = (
        None if arguments.report is None else config.parse("report", arguments.report, "--report")
    )
    if report:
        result.prepare_folder(report)
    # All runs share one guard, so each may overwrite what another has written.
    file_guard.apply_settings(settings)
    request = script_plan.Request(
        space,
        ranker,
        words,
        _flags(given),
        _environment(),
        arguments.step,
        report,
        jobs,
        time_limit,
        as_json=arguments.json,
        is_quiet=arguments.quiet,
    )
    if not (arguments.topology or config.variable(config.SETTINGS["topology"].variable)):
        ending.log(
            f"Without --topology, the plan tries only the default, {space.pods[0].topology}."
        )
    process_tree.supervise(request.carry_out)


def _space(arguments: argparse.Namespace) -> "Space":
    from pocketpod.planning import values
    from pocketpod.planning.space import Space

    def given(name: str) -> Sequence[str]:
        variable = config.variable(config.SETTINGS[name].variable)
        return getattr(arguments, name) or [variable or str(getattr(config.Settings, name))]

    slices = values.whole_numbers("--slices", ",".join(given("slices")))
    varied, largest = values.varied(arguments.vary), values.searched(arguments.largest)
    return Space.of(given("topology"), slices, varied, largest)


def _words(arguments: argparse.Namespace, space: "Space") -> list[str]:
    """Returns the program and its arguments, once they are known to make a command."""
    from pocketpod.planning import values

    words: list[str] = ["-m"] * arguments.is_module + arguments.program
    first = next(space.points())
    if space.searched:
        first = first.with_value(space.searched, space.searched_values[0])
    as_typed = {name: f"{{{name}}}" for name in values.placeholders(words)}
    filled = values.fill(arguments.program, as_typed | first.names)
    typed = command.parse(filled, is_module=arguments.is_module)
    if typed.python and typed.python.is_from_stdin:
        raise SettingError("A plan runs its script many times, so it cannot read it from a pipe.")
    if hint := command.misplaced_flags(typed, arguments.parser, arguments):
        ending.log(hint)
    _check_names(space.names, values.placeholders(words))
    return words


def _check_names(varied: Sequence[str], used: Sequence[str]) -> None:
    from pocketpod.planning.pods import FACTS

    if name := next((each for each in used if each not in (*varied, *FACTS)), None):
        advice = did_you_mean(f"{{{name}}}", (f"{{{each}}}" for each in (*varied, *FACTS))) or (
            f" Put --vary {name}=... before the script, or write {{{{{name}}}}} to pass it on."
        )
        raise SettingError(f"{{{name}}} is used but never varied.{advice}")
    if name := next((each for each in varied if each not in used), None):
        raise SettingError(
            f"{name} is varied but never used. Put {{{name}}} in the script's arguments."
        )


def _settings(given: Mapping[str, object], space: "Space") -> config.Settings:
    smallest = min(space.pods, key=lambda pod: pod.chips)
    ours = {"topology": smallest.topology, "slices": smallest.slices, "mode": "dry"}
    settings = config.load({**given, **ours}, lambda setting: setting.flag)
    if settings.hbm == "off":
        raise SettingError("A plan needs a limit on HBM to tell what fits, so hbm cannot be off.")
    return settings


def _flags(given: Mapping[str, object]) -> list[str]:
    flags: list[str] = []
    for name, value in given.items():
        flag = config.SETTINGS[name].flag
        if isinstance(value, bool):
            flags.append(flag if value else f"--no-{flag[2:]}")
        elif value is not None:
            flags += flag, str(value)
    return flags


def _environment() -> dict[str, str]:
    """Returns the variables of every run, without those for which the plan has flags of its own."""
    dropped = {each.variable for name, each in config.SETTINGS.items() if name not in _SHARED}
    dropped |= {*config.RUN_VARIABLES.values(), config.RUN_OPTIONS_VARIABLE}
    return {name: value for name, value in os.environ.items() if name not in dropped}


def _jobs(text: str | None) -> int:
    if text is None:
        return len(os.sched_getaffinity(0))
    if not text.strip().isdecimal() or len(text) > 9 or int(text) < 1:
        raise SettingError(f"--jobs={text!r:.100} is not valid. It takes a whole number from 1 on.")
    return int(text)
