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
    if folder:
        try:
            files.write(report, folder)
        except OSError as error:
            say(f"the report could not be written: {error}")
            code, folder = 1, None
    if not run_options.is_quiet and (report["programs"] or report["peak_hbm_bytes"] or folder):
        say(terminal.run(report, folder))
    if run_options.fail_on and report["left_out"]:
        say(f"--fail-on fails this run, since {', '.join(report['left_out'])} went unchecked.")
        code = 1
    if fatal := [each for each in report["findings"] if each["code"] in run_options.fail_on]:
        codes = ", ".join(dict.fromkeys(each["code"] for each in fatal))
        details = f"\n{terminal.findings(fatal)}" if run_options.is_quiet else ""
        say(f"--fail-on fails this run, for {codes}.{details}")
        code = FINDINGS_EXIT_CODE
    return code
