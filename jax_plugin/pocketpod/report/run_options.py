"""Describes what `pocketpod run` asks of the processes that it starts, beyond the settings."""

import dataclasses
import json
import os
from typing import Self

from pocketpod import config
from pocketpod.analysis import findings

FINDINGS_EXIT_CODE = 3


@dataclasses.dataclass(frozen=True)
class RunOptions:
    command: list[str]
    is_quiet: bool = False
    fail_on: list[str] = dataclasses.field(default_factory=list)
    fail_on_label: str = "--fail-on"
    """The flag or the variable through which the user has given `fail_on`."""
    shows_progress: bool = False
    report: str | None = None
    """The run's report folder. The script's children inherit the setting, but must not use it."""
    parts: str | None = None
    """The folder in which the run's processes leave their parts of the report for the launcher."""
    pid: int | None = dataclasses.field(default_factory=os.getpid)
    """The one process that reports to the run, or None if each that inherits these options does.

    A process that reports puts its own id here, since its children stand for other machines.
    """

    def as_variables(self) -> dict[str, str]:
        return {config.RUN_OPTIONS_VARIABLE: json.dumps(dataclasses.asdict(self))}

    def with_pid(self, pid: int | None) -> Self:
        return dataclasses.replace(self, pid=pid)

    @classmethod
    def inherited(cls) -> Self | None:
        text = config.variable(config.RUN_OPTIONS_VARIABLE)
        return cls(**json.loads(text)) if text else None

    @classmethod
    def joined(cls, pid: int) -> Self | None:
        """Returns the options of the run to which this process, of that id, reports, if any."""
        options = cls.inherited()
        if options is None or options.pid not in (None, pid):
            return None
        has_ended = options.parts and not os.path.isdir(options.parts)
        return None if has_ended else options


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a process tells the launcher about itself, beside its part of the report."""

    pid: int
    job: str | None
    """The id of the job whose hosts share a pod, or None if this process has one of its own."""
    folder: str | None
    """The folder that the process's own settings name for the report."""
    has_used_pod: bool


def parse_fail_on(flags: list[str]) -> tuple[list[str], str]:
    """Returns the codes in the values of --fail-on or else in its variable, and which gave them."""
    label = "--fail-on" if flags else config.RUN_VARIABLES["fail_on"]
    if not (given := flags or config.variable(label)):
        return [], label
    try:
        codes = findings.parse_codes(given)
    except ValueError as error:
        raise config.SettingError(f"{label}: {error}") from None
    if not codes:
        raise config.SettingError(f"{label} needs the code of a finding, or all.")
    return sorted(codes), label
