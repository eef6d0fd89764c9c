"""Concludes a run, in its launcher or, if it has none, in its only process."""

from collections.abc import Callable
from pathlib import Path

from pocketpod.report import files, terminal
from pocketpod.report.document import Document
from pocketpod.report.run_options import FINDINGS_EXIT_CODE, RunOptions


def conclude(
    report: Document, folder: Path | None, run_options: RunOptions, say: Callable[[str], None]
) -> int:
    """Writes the report and prints a summary. Returns the exit code to use in place of zero."""
    code = 0
    if folder and not write(report, folder, say):
        code, folder = 1, None
    if not run_options.is_quiet and (report["programs"] or report["peak_hbm_bytes"] or folder):
        say(terminal.run(report, folder))
    return check(report, run_options, say) or code


def write(report: Document, folder: Path, say: Callable[[str], None]) -> bool:
    """Writes the report, or says why it cannot and returns False."""
    try:
        files.write(report, folder)
    except OSError as error:
        say(f"the report could not be written: {error}")
        return False
    return True


def check(report: Document, run_options: RunOptions, say: Callable[[str], None]) -> int:
    """Holds the report against --fail-on. Returns the exit code to use in place of zero."""
    code, fails = 0, f"{run_options.fail_on_label} fails this run"
    if run_options.fail_on and report["left_out"]:
        say(f"{fails}, since {', '.join(report['left_out'])} went unchecked.")
        code = 1
    if fatal := [each for each in report["findings"] if each["code"] in run_options.fail_on]:
        codes = ", ".join(dict.fromkeys(each["code"] for each in fatal))
        details = f"\n{terminal.findings(fatal)}" if run_options.is_quiet else ""
        say(f"{fails}, for {codes}.{details}")
        code = FINDINGS_EXIT_CODE
    return code
