"""The `pocketpod` command. Each of its commands has a module here."""

import argparse
import sys
from collections.abc import Sequence

from pocketpod import config, version
from pocketpod.cli import diff, plan, run, topology
from pocketpod.cli.parser import Parser
from pocketpod.report import hints

_COMMANDS = (
    run,
    plan,
    diff,
    topology,
)


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    arguments = _parser().parse_args(words or ["--help"])
    hints.check_spelling()
    try:
        arguments.command(arguments)
    except config.SettingError as error:
        print(f"pocketpod: {error}", file=sys.stderr)
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = Parser("pocketpod", description="A TPU pod made of ordinary CPUs.")
    parser.add_argument("--version", action="version", version=f"pocketpod {version.release()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_to(commands)
    return parser
