"""The command `pocketpod topology`."""

import argparse
import json
import signal

from pocketpod import config, topology


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    show = commands.add_parser("topology", help="describe a topology, or list the chips")
    show.set_defaults(command=_show_topology)
    show.add_argument("name", nargs="*", metavar="NAME", help="such as v5p:4x4x8 or v5litepod-16")
    show.add_argument("--slices", default="1", help=config.SETTINGS["slices"].help)
    show.add_argument("--json", action="store_true", help="print JSON, with every device and link")


def _show_topology(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from pocketpod.report import topology as report

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The command ends quietly under `| head`.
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
        console = Console(highlight=False)
        with console.capture() as captured:
            console.print(text)
        print(*map(str.rstrip, captured.get().splitlines()), sep="\n")  # rich pads its tables.
