"""The command `pocketpod diff`."""

import argparse

from pocketpod import config


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    diff = commands.add_parser("diff", help="compare the reports of two runs")
    diff.set_defaults(command=_diff)
    diff.add_argument("before", metavar="BEFORE", help="the baseline's report folder or report.json")
    diff.add_argument("after", metavar="AFTER", help="that of the run with the change")
    diff.add_argument("--fail-over", metavar="PERCENT")
    diff.add_argument("--format", choices=("text", "markdown", "json"), default="text")


def _diff(arguments: argparse.Namespace) -> None:
    raise config.SettingError("This version cannot compare reports yet.")
