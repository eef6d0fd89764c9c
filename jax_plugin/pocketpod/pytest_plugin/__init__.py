"""The `pytest11` entry point: a test with the marker `pocketpod` runs on that pod.

Every pytest in the environment imports this module, so it imports the rest only for such a test.
"""

import os
from pathlib import Path

import pytest

from pocketpod import plugin
from pocketpod.config import RUN_OPTIONS_VARIABLE
from pocketpod.report import hints

MARKER = "pocketpod"
ASSIGNMENT = "_POCKETPOD_TEST"
"""The variable that tells a host's pytest which test to run."""

SHARED_PATH = pytest.StashKey[Path]()
"""The stash key of the folder that the hosts share. It is set only in a host's pytest."""


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    if assignment := os.environ.pop(ASSIGNMENT, None):
        from pocketpod.pytest_plugin import host

        pluginmanager.register(host.HostPlugin(assignment))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(topology, slices=1, hosts=1, mode=None, hbm=None, timeout=None): "
        "run the test on that pod, in processes of its own",
    )
    # The commands that tests start stand for other machines, as a script's do.
    os.environ.update(run_variables(os.getpid()))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes() -> None:
    """Lets xdist's workers report to the `pocketpod run` that has started this pytest."""
    os.environ.update(run_variables(None))


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.get_closest_marker(MARKER) and (hint := hints.unused_settings()):
        hints.mark_as_given(hint)  # The settings are for the marked tests.


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.testsfailed:
        plugin.record_failure(f"{session.testsfailed:,} of pytest's tests failed")


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    """Repeats the hints, since pytest drops the output of a test that passes."""
    if terminalreporter.config.getoption("capture") != "no":
        while hints.printed:
            terminalreporter.write_line(hints.printed.pop(0))


def run_variables(pid: int | None) -> dict[str, str]:
    """Returns the variables with which only `pid`, or each child, reports to this pytest's run."""
    if RUN_OPTIONS_VARIABLE not in os.environ:
        return {}
    from pocketpod.report.run_options import RunOptions

    options = RunOptions.joined(os.getpid())
    return options.with_pid(pid).as_variables() if options else {}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if item.get_closest_marker(MARKER) is None or SHARED_PATH in item.config.stash:
        return None
    from pocketpod.pytest_plugin import delegation

    return delegation.run(item, nextitem)


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """Returns an empty folder that all hosts of the test share, as real hosts share a bucket."""
    if SHARED_PATH in request.config.stash:
        return request.config.stash[SHARED_PATH]
    path: Path = request.getfixturevalue("tmp_path")
    return path
