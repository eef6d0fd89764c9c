"""The pytest plugin inside each run. It logs a test's start too, so that a crash has a name."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

LOG, VARIANT = "CONFORMANCE_LOG", "CONFORMANCE_VARIANT"
WHOLE_FILE = "(the file)"
"""This name stands for what happens outside of any test."""


def read(log: Path) -> dict[str, tuple[str, str]]:
    """Returns for each test "passed", "skipped", "failed" or "crashed", and the reason."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {name: (outcome, why) for name, outcome, why in map(json.loads, lines)}


def append(log: Path, name: str, outcome: str, why: str = "") -> None:
    with log.open("a") as lines:
        lines.write(json.dumps([name, outcome, why]) + "\n")


def pytest_configure(config: pytest.Config) -> None:
    from absl import flags

    from pocketpod.compat import testing

    flags.FLAGS.mark_as_parsed()  # Tests that ask absltest for a folder need this.
    variant = os.environ[VARIANT]
    testing.skip_and_tolerate_as("tpu" if variant == "tpu" else "cpu")
    if config.rootpath.name == "pallas":
        testing.import_test_helpers_from(config.rootpath.parents[1])
        _keep_hypothesis_from_shrinking()
    if variant == "fold":  # The mode fold would refuse what cannot be folded.
        from pocketpod.executors import select

        select.FOLD_ABOVE_DEVICES = 1


def _keep_hypothesis_from_shrinking() -> None:
    """Each attempt would compile a kernel, so a failure would run into the limit on time."""
    import hypothesis

    hypothesis.settings.register_profile("conformance", phases=[hypothesis.Phase.generate])
    hypothesis.settings.load_profile("conformance")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        append(_log(), WHOLE_FILE, "crashed", report.longreprtext[-300:])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    done = read(_log())  # An earlier attempt may have crashed part of the way through.
    items[:] = [item for item in items if _name(item.nodeid) not in done]
    for item in filter(_asks_for_an_interpreter, items):
        item.add_marker(pytest.mark.skip("It tests one of JAX's interpreters for Pallas."))


def _asks_for_an_interpreter(item: pytest.Item) -> bool:
    return bool(getattr(getattr(item, "cls", None), "INTERPRET", False))


class _Outcomes:
    def __init__(self) -> None:
        self._reports: list[pytest.TestReport] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports = []
        append(_log(), _name(nodeid), "crashed", "The process died or hung.")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        append(_log(), _name(nodeid), *next(self._worst_first(), ("passed", "")))

    def _worst_first(self) -> Iterator[tuple[str, str]]:
        for report in (each for each in self._reports if each.failed):
            crash = getattr(report.longrepr, "reprcrash", None)
            yield "failed", (crash.message if crash else report.longreprtext)[:300]
        # A skipped subtest does not skip its test.
        for report in (each for each in self._reports if type(each) is pytest.TestReport):
            if report.skipped:
                yield "skipped", report.longreprtext[-300:]


def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.pluginmanager.register(_Outcomes())


def _log() -> Path:
    return Path(os.environ[LOG])


def _name(nodeid: str) -> str:
    return nodeid.partition("::")[2].replace("::", ".", 1)
