"""Runs a marked test under `pocketpod run -m pytest`, and reports its hosts' results as one."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

from pocketpod import config
from pocketpod.errors import did_you_mean
from pocketpod.pytest_plugin import ASSIGNMENT, MARKER, outcomes, run_variables
from pocketpod.pytest_plugin.host import Assignment

_KEYWORDS = ("topology", "slices", "hosts", "mode", "hbm", "timeout")
# The marker alone says how many hosts a test has, and the test runs once.
_JOB_VARIABLES = [config.RUN_VARIABLES[name] for name in ("hosts", "fail_host", "restarts")]


def run(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Runs the test and returns True, or returns None to let pytest skip it without a process."""
    skipifs = item.iter_markers("skipif")
    if item.get_closest_marker("skip") or any(mark.args[:1] == (True,) for mark in skipifs):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reraise = (KeyboardInterrupt, pytest.exit.Exception)
    reports: list[pytest.TestReport] = []
    call = pytest.CallInfo.from_call(lambda: reports.extend(_delegate(item)), "call", reraise)
    if call.excinfo:
        reports.append(pytest.TestReport.from_item_and_call(item, call))
    # Earlier tests kept fixtures alive for this one, and no public API tears them down.
    teardown = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(nextitem), "teardown", reraise
    )
    if teardown.excinfo or reports[-1].when != "teardown":
        reports = [each for each in reports if each.when != "teardown"]
        reports.append(pytest.TestReport.from_item_and_call(item, teardown))
    for report in reports:
        report.nodeid = item.nodeid
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _delegate(item: pytest.Item) -> list[pytest.TestReport]:
    settings = _marker_arguments(item)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    if folder := os.environ.get(config.SETTINGS["report"].variable):
        name = re.sub(r"[^\w.-]+", "-", item.nodeid).strip("-")[-200:]
        flags.append(f"--report={os.path.join(folder, name)}")
    launcher_only = [settings.pop(name, None) for name in ("hosts", "timeout")]
    # xdist puts a test's group after its id.
    nodeid = item.nodeid[: item.nodeid.rindex(item.name) + len(item.name)]
    inherited = {
        name: value
        for name, value in (os.environ | run_variables(None)).items()
        if not name.startswith("PYTEST_XDIST_") and name not in _JOB_VARIABLES
    }
    is_shown = item.config.getoption("capture") == "no"
    with tempfile.TemporaryDirectory(prefix="pocketpod-") as scratch:
        assignment = Assignment(str(item.path), nodeid, settings, scratch)
        assignment.shared.mkdir()
        launcher = [sys.executable, "-m", "pocketpod", "run", "--quiet", *flags]
        process = subprocess.run(
            [*launcher, "-m", "pytest", *_pytest_arguments(item.config, scratch)],
            cwd=item.config.invocation_params.dir,
            env=inherited | {ASSIGNMENT: assignment.encode()},
            stdin=subprocess.DEVNULL,
            stdout=None if is_shown else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            check=False,
            errors="replace",
        )
        if is_shown:
            sys.stderr.write(process.stderr)
        return outcomes.merge(item, assignment, process, names_hosts=any(launcher_only))


def _marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """Returns the merged arguments of the test's markers. A test's own override its module's."""
    keywords: dict[str, Any] = {"slices": 1}
    for mark in reversed([*item.iter_markers(MARKER)]):
        if len(mark.args) > 1 or not mark.kwargs.keys() <= {*_KEYWORDS[len(mark.args) :]}:
            usage = ", ".join(f"{name}=" for name in _KEYWORDS[1:])
            advice = "".join(did_you_mean(k, _KEYWORDS) for k in mark.kwargs if k not in _KEYWORDS)
            message = f"The marker is pytest.mark.{MARKER}(topology, {usage}).{advice}"
            pytest.fail(message, pytrace=False)
        keywords |= dict(zip(_KEYWORDS, mark.args, strict=False), **mark.kwargs)
    if keywords.get("hosts") == 1 and keywords.get("timeout") is None:
        del keywords["hosts"]
    return {name: str(value) for name, value in keywords.items() if value is not None}


def _pytest_arguments(options: pytest.Config, scratch: str) -> Iterator[str]:
    """Yields the user's arguments, after some that keep a host out of this pytest's files."""
    if options.pluginmanager.has_plugin("cacheprovider"):
        yield f"--override-ini=cache_dir={scratch}/cache"
    if options.pluginmanager.has_plugin("pytest_cov"):
        yield "--no-cov"
    yield from map(os.fspath, options.invocation_params.args)
