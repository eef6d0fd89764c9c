"""The command `pocketpod run`."""

import argparse
import os
from pathlib import Path

from pocketpod import config, file_guard
from pocketpod.analysis import findings
from pocketpod.launch import options, single_process
from pocketpod.report import document, files
from pocketpod.report.run_options import FINDINGS_EXIT_CODE, RunOptions

# The report's copy of the command is truncated, because it travels in an environment variable.
_MAX_WORDS, _MAX_WORD_LENGTH = 64, 160


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    run = commands.add_parser(
        "run",
        help="run a Python program on a pod",
        usage="pocketpod run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Runs a Python program on a pod. All that follows its name is the program's.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run, parser=run)
    for setting in config.SETTINGS.values():
        if setting.is_switch:
            run.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=setting.help)
        else:
            run.add_argument(setting.flag, help=setting.help)
    run.add_argument("-q", "--quiet", action="store_true", help="print no summary at the end")
    run.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="CODE,...",
        help=f"exit with {FINDINGS_EXIT_CODE} for any of: {', '.join(findings.CODES)}, or all",
    )
    options.add_flags(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _run(arguments: argparse.Namespace) -> None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        arguments.parser.error("name a script, or a module after -m")
    if not arguments.is_module and program[0] != "-" and not os.path.exists(program[0]):
        is_python = program[0].startswith("python")
        hint = "leave out the interpreter" if is_python else "put -m before a module's name"
        arguments.parser.error(f"there is no script {program[0]!r}; {hint}")
    given = {name: getattr(arguments, name) for name in config.SETTINGS}
    settings = config.load(given, lambda setting: setting.flag)
    launch = options.Options.parse(arguments, settings)
    if launch and program[0] == "-":
        arguments.parser.error("several hosts cannot read one script from standard input")
    command = ["-m" if arguments.is_module else "--", *program]
    run_options = _run_options(arguments, command[not arguments.is_module :], settings)
    file_guard.apply_settings(settings)
    environment = single_process.environment_with(given | {"report": settings.report})
    if settings.report:
        _clear_report(settings.report, document.empty(settings, run_options.command))
    if launch is None:
        single_process.run(command, environment, run_options, settings)
    from pocketpod.launch import job

    job.run(command, environment, launch, run_options, settings)


def _run_options(
    arguments: argparse.Namespace, command: list[str], settings: config.Settings
) -> RunOptions:
    try:
        fail_on = findings.parse_codes(arguments.fail_on)
    except ValueError as error:
        raise config.SettingError(f"--fail-on: {error}") from None
    if arguments.fail_on and not fail_on:
        raise config.SettingError("--fail-on needs the code of a finding, or all.")
    is_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
    return RunOptions(
        [word[:_MAX_WORD_LENGTH] for word in command[:_MAX_WORDS]],
        arguments.quiet,
        sorted(fail_on),
        shows_progress=is_terminal and not arguments.quiet,
        report=str(settings.report) if settings.report else None,
    )


def _clear_report(folder: Path, report: document.Document) -> None:
    """Writes an empty report, or a script that ends before it uses JAX would leave an old one."""
    try:
        files.write(report, folder)
    except OSError as error:
        raise config.SettingError(f"The report cannot be written: {error}") from None
