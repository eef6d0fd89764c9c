"""Merges the hosts' pytest reports into the reports of one test."""

import builtins
import collections
import json
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from pocketpod.hosts.sharing import format_hosts
from pocketpod.pytest_plugin.host import Assignment

_PHASES = ("setup", "call", "teardown")
_WORST_FIRST = ("failed", "skipped", "passed")
_MAX_OUTPUT_CHARACTERS = 20_000


def merge(
    item: pytest.Item,
    assignment: Assignment,
    process: subprocess.CompletedProcess[str],
    *,
    names_hosts: bool,
) -> list[pytest.TestReport]:
    """Returns a report for each phase. Calls `pytest.fail` if they do not explain the job's end."""
    phases: dict[str, dict[int, pytest.TestReport]] = collections.defaultdict(dict)
    errors, warned = {}, set()
    for host, event in _events(assignment):
        if "report" in event:
            hook = item.config.hook.pytest_report_from_serializable
            report = hook(config=item.config, data=event["report"])
            if isinstance(report.longrepr, list):  # JSON has turned a skip's tuple into a list.
                report.longrepr = tuple(report.longrepr)
            phases[report.when][host] = report
        elif "warning" in event:
            warned.add(tuple(event["warning"]))
        else:
            errors[host] = event["error"]
    for warning in sorted(warned):
        _warn(item, *warning)
    reports = [_merge_phase(phases[when], names_hosts) for when in _PHASES if when in phases]
    # A host that fails as expected leaves the others waiting, as any failure does.
    is_explained = any(each.failed or hasattr(each, "wasxfail") for each in reports)
    if not is_explained and (process.returncode != 0 or "teardown" not in phases):
        pytest.fail(_cause(process, errors, has_started=bool(phases)), pytrace=False)
    if names_hosts and process.stderr.strip():
        for report in (each for each in reports if each.failed):
            report.sections.append(("pocketpod run", process.stderr[-_MAX_OUTPUT_CHARACTERS:]))
    return reports


def _events(assignment: Assignment) -> Iterator[tuple[int, dict[str, Any]]]:
    for host, path in assignment.event_files():
        # After the last newline there is nothing, or what a host was writing when it was killed.
        for line in path.read_text().split("\n")[:-1]:
            yield host, json.loads(line)


def _merge_phase(reports: Mapping[int, pytest.TestReport], names_hosts: bool) -> pytest.TestReport:
    """Returns the worst report. The earliest failure wins, since it may have caused the others."""
    first = min(reports, key=lambda h: (_WORST_FIRST.index(reports[h].outcome), reports[h].stop))
    report = reports[first]
    if not names_hosts:
        return report
    report.sections = [
        (f"{title} (host {host})", content)
        for host, each in reports.items()
        for title, content in each.sections
    ]
    if report.failed:
        others = [host for host, each in reports.items() if each.failed and host != first]
        for host in others:
            if reports[host].longreprtext != report.longreprtext:
                report.sections.append((f"Failure on host {host}", reports[host].longreprtext))
        _name_host(report, first, f", and then on {format_hosts(others)}" if others else "")
    return report


def _name_host(report: pytest.TestReport, host: int, rest: str) -> None:
    failure: Any = report.longrepr
    if getattr(failure, "reprcrash", None):
        failure.reprcrash.message = f"host {host}: {failure.reprcrash.message}"
        failure.addsection("pocketpod", f"It failed on host {host}{rest}.")
    else:
        report.longrepr = f"On host {host}{rest}: {failure}"


def _cause(
    process: subprocess.CompletedProcess[str], errors: Mapping[int, str], *, has_started: bool
) -> str:
    output = process.stderr[-_MAX_OUTPUT_CHARACTERS:].strip()
    if errors:
        return f"Host {min(errors)} could not collect the test:\n{errors[min(errors)]}"
    if process.returncode == pytest.ExitCode.NO_TESTS_COLLECTED and not has_started:
        return (
            "Host 0 has no test with this id. Ids must be the same in every process, so they "
            "cannot be random or depend on JAX's devices."
        )
    launcher_lines = [line for line in output.splitlines() if line.startswith("pocketpod: ")]
    code = process.returncode
    how = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
    headline = launcher_lines[-1] if launcher_lines else f"host 0 {how} before the test had ended"
    return f"{headline}\n\n{output}" if output not in ("", headline) else headline


def _warn(item: pytest.Item, message: str, category: str, path: str, line: int) -> None:
    kind = getattr(builtins, category, None) or type(category, (Warning,), {})
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": warnings.WarningMessage(message, kind, path, line),
            "when": "runtest",
            "nodeid": item.nodeid,
            "location": None,
        }
    )
