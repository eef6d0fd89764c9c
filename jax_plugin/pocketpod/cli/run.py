"""The command `pocketpod run`."""

import argparse
import os
from pathlib import Path

from pocketpod import config, file_guard
from pocketpod.analysis import findings
from pocketpod.cli.parser import add_program, add_settings
from pocketpod.launch import command, ending, options, single_process
from pocketpod.launch.ending import Run
from pocketpod.report import document, files
from pocketpod.report.run_options import FINDINGS_EXIT_CODE, RunOptions, parse_fail_on

# The report's copy of the command is truncated, because it travels in an environment variable.
_MAX_WORDS, _MAX_WORD_LENGTH = 64, 160


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    run = commands.add_parser(
        "run",
        help="run a script or any command on a pod",
        usage="pocketpod run [options] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]",
        description="Runs a Python script, or a command such as pytest or ./launch.sh, on a pod. "
        "All that follows its name is the program's.",
        epilog="Each option with a long name is also a variable, as POCKETPOD_FAIL_ON is.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run, parser=run)
    add_settings(run, config.SETTINGS)
    run.add_argument(
        "-q", "--quiet", action=argparse.BooleanOptionalAction, help="print no summary at the end"
    )
    run.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="CODE,...",
        help=f"exit with {FINDINGS_EXIT_CODE} for any of: {', '.join(findings.CODES)}, or all",
    )
    options.add_flags(run)
    add_program(run)


def _run(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in config.SETTINGS}
    settings = config.load(given, lambda setting: setting.flag)
    launch = options.Options.parse(arguments, settings)
    # This comes before the command, whose name a --fail-on without a code has taken.
    fail_on = parse_fail_on(arguments.fail_on)
    typed = command.parse(arguments.program, is_module=arguments.is_module)
    if launch and typed.python and typed.python.is_from_stdin:
        raise config.SettingError("several hosts cannot read one script from standard input.")
    run = Run(typed, _run_options(arguments, typed, settings, *fail_on), settings)
    if hint := command.misplaced_flags(typed, arguments.parser, arguments):
        ending.log(hint)
    file_guard.apply_settings(settings)
    environment = single_process.environment_with(given | {"report": settings.report})
    if not typed.is_script:
        environment["PATH"] = command.search_path()
    if settings.report:
        _clear_report(settings.report, run.empty_report())
    if launch is None:
        single_process.run(run, environment)
    from pocketpod.launch import job

    job.run(run, environment, launch)


def _run_options(
    arguments: argparse.Namespace,
    typed: command.Command,
    settings: config.Settings,
    fail_on: list[str],
    label: str,
) -> RunOptions:
    is_quiet = options.is_quiet(arguments)
    is_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
    return RunOptions(
        [word[:_MAX_WORD_LENGTH] for word in typed.words[:_MAX_WORDS]],
        is_quiet,
        fail_on,
        label,
        shows_progress=is_terminal and not is_quiet,
        report=str(settings.report) if settings.report else None,
    )


def _clear_report(folder: Path, report: document.Document) -> None:
    """Writes an empty report, or a script that ends before it uses JAX would leave an old one."""
    try:
        files.write(report, folder)
    except OSError as error:
        raise config.SettingError(f"The report cannot be written: {error}") from None
