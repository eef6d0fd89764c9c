"""The plugin inside each host's pytest, which has the user's options and runs a single test."""

import dataclasses
import json
import os
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

import pocketpod
from pocketpod.hosts.control_channel import CONTROL_CHANNEL
from pocketpod.pytest_plugin import SHARED_PATH

# Only the parent pytest may select or distribute tests, prompt the user, or write files.
_OPTION_OVERRIDES: dict[str, object] = {
    "cacheclear": False,
    "deselect": [],
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "keyword": "",
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
    "markexpr": "",
    "no_header": True,
    "no_summary": True,
    "numprocesses": 0,
    "pastebin": None,
    "pyargs": False,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}


@dataclasses.dataclass(frozen=True)
class Assignment:
    path: str
    nodeid: str
    settings: dict[str, Any]
    folder: str
    """The folder in which each host writes its events to a file, as lines of JSON."""

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def events_of(self, host: int) -> Path:
        return Path(self.folder, f"events-{host}")

    def event_files(self) -> list[tuple[int, Path]]:
        paths = Path(self.folder).glob("events-*")
        return sorted((int(path.name.removeprefix("events-")), path) for path in paths)

    @property
    def shared(self) -> Path:
        return Path(self.folder, "shared")


class HostPlugin:
    def __init__(self, assignment: str) -> None:
        self._assignment = Assignment(**json.loads(assignment))
        self._index = CONTROL_CHANNEL.worker.index if CONTROL_CHANNEL.worker else 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        self._config = config
        config.stash[SHARED_PATH] = self._assignment.shared
        config.args = [self._assignment.path]
        basetemp = Path(self._assignment.folder, f"host-{self._index}")
        vars(config.option).update(_OPTION_OVERRIDES, basetemp=str(basetemp))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # A conftest may give the items other ids, or drop some.
        before = [*items]
        yield
        items[:] = [item for item in before if item.nodeid == self._assignment.nodeid][:1]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write_event(error=report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        pocketpod.configure(**self._assignment.settings)  # A conftest may have chosen another pod.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        hook = self._config.hook.pytest_report_to_serializable
        self._write_event(report=hook(config=self._config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            message, category = warning_message.message, warning_message.category.__name__
            line = warning_message.filename, warning_message.lineno
            self._write_event(warning=(str(message), category, *line))

    def _write_event(self, **event: object) -> None:
        with self._assignment.events_of(self._index).open("a") as events:
            events.write(json.dumps(event, default=repr) + "\n")
