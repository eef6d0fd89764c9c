"""The command `pocketpod diff`."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from pocketpod import config


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    diff = commands.add_parser(
        "diff",
        help="show what a change costs, from the reports of two runs",
        description="Shows how HBM, time, traffic and findings differ between two runs. Make their "
        "reports with: pocketpod run --report FOLDER SCRIPT",
    )
    diff.set_defaults(command=_diff)
    diff.add_argument(
        "before", metavar="BEFORE", help="the baseline's report folder or report.json"
    )
    diff.add_argument("after", metavar="AFTER", help="that of the run with the change")
    diff.add_argument(
        "--fail-over",
        metavar="PERCENT",
        help="exit with 3 if a cost grows by more than this, such as 5%%, or a finding is new",
    )
    diff.add_argument(
        "--format",
        type=lambda word: {"md": "markdown", "txt": "text"}.get(word.lower(), word.lower()),
        choices=("text", "markdown", "json"),
        default="text",
        help="markdown is for a pull request (default: text)",
    )


def _diff(arguments: argparse.Namespace) -> None:
    limit = None if arguments.fail_over is None else _parse_limit(arguments.fail_over)

    from pocketpod.analysis import text
    from pocketpod.report.diff import comparison, data, markdown, reading, terminal
    from pocketpod.report.run_options import FINDINGS_EXIT_CODE

    if not (arguments.before and arguments.after):  # An unset variable would name this folder.
        raise config.SettingError("A report's path is empty. Give a report folder or report.json.")
    paths = (Path(os.path.expanduser(each)) for each in (arguments.before, arguments.after))
    try:
        before, after = map(reading.read, paths)
        compared = comparison.compare(before, after, limit)
    except reading.ReportError as error:
        raise config.SettingError(text.printable(str(error))) from None
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The command ends quietly under `| head`.
    renderers = {"text": terminal.render, "markdown": markdown.render, "json": data.render}
    print(renderers[arguments.format](compared))
    if compared.fails:
        sys.exit(FINDINGS_EXIT_CODE)


def _parse_limit(typed: str) -> float:
    """Returns a percentage such as "5%" as a fraction."""
    given = re.fullmatch(r"\+?([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*(%?)", typed.strip())
    if not given:
        raise config.SettingError(
            f"--fail-over={typed!r:.100} is not valid. It takes a percentage of 0 or more. For "
            "example: --fail-over 2.5%"
        )
    percent = float(given[1])
    if 0 < percent < 1 and not given[2]:
        raise config.SettingError(
            f"--fail-over {percent:g} could be a fraction or a percentage. Write "
            f"{100 * percent:g}% or {percent:g}%."
        )
    return percent / 100
