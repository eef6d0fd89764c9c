"""The `pocketpod` command."""

import argparse
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Sequence

from pocketpod import config, topology
from pocketpod.launch import options, process


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except config.SettingError as error:
        print(f"pocketpod: {error}", file=sys.stderr)
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pocketpod", description="A TPU pod made of ordinary CPUs.")
    version = importlib.metadata.version("pocketpod")
    parser.add_argument("--version", action="version", version=f"pocketpod {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a Python program on a pod",
        usage="pocketpod run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Runs a Python program on a pod. All that follows its name is the program's.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run, parser=run)
    for setting in config.SETTINGS.values():
        if setting.name == "pose_as_tpu":
            run.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=setting.help)
        else:
            run.add_argument(setting.flag, help=setting.help)
    options.add_flags(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    show = commands.add_parser("topology", help="describe a topology, or list the chips")
    show.set_defaults(command=_show_topology)
    show.add_argument("name", nargs="*", metavar="NAME", help="such as v5p:4x4x8 or v5litepod-16")
    show.add_argument("--slices", default="1", help=config.SETTINGS["slices"].help)
    show.add_argument("--json", action="store_true", help="print JSON, with every device and link")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        arguments.parser.error("name a script, or a module after -m")
    if not arguments.is_module and program[0] != "-" and not os.path.exists(program[0]):
        is_python = program[0].startswith("python")
        hint = "leave out the interpreter" if is_python else "put -m before a module's name"
        arguments.parser.error(f"there is no script {program[0]!r}; {hint}")
    given = {name: getattr(arguments, name) for name in config.SETTINGS}
    launch = options.Options.parse(arguments, config.load(given, lambda setting: setting.flag))
    command = ["-m" if arguments.is_module else "--", *program]
    if launch is None:
        process.replace_this_process(command, process.environment_with(given))
    if program[0] == "-":
        arguments.parser.error("several hosts cannot read one script from standard input")
    from pocketpod.launch import job

    job.run(command, process.environment_with(given), launch)


def _show_topology(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from pocketpod.report import topology as report

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly under `| head`.
    data: object
    if arguments.name:
        slices = config.parse("slices", arguments.slices, label="--slices")
        try:
            pod = topology.describe(" ".join(arguments.name), slices)
        except ValueError as error:
            raise config.SettingError(str(error)) from None
        data, text = report.as_json(pod), report.summary(pod)
    else:
        data, text = report.chips_as_json(topology.chips()), report.chip_table(topology.chips())
    if arguments.json:
        print(json.dumps(data))
    else:
        Console(highlight=False).print(text)
