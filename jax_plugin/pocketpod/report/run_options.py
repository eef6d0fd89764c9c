"""Describes what `pocketpod run` asks of the processes that it starts, beyond the settings."""

import dataclasses
import json
import os
from typing import Self

VARIABLE = "_POCKETPOD_RUN"
FINDINGS_EXIT_CODE = 3


@dataclasses.dataclass(frozen=True)
class RunOptions:
    command: list[str]
    is_quiet: bool = False
    fail_on: list[str] = dataclasses.field(default_factory=list)
    shows_progress: bool = False
    report: str | None = None
    """The run's report folder. The script's children inherit the setting, but must not use it."""
    parts: str | None = None
    """The folder in which the run's processes leave their parts of the report for the launcher."""
    pid: int = dataclasses.field(default_factory=os.getpid)

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def inherited(cls) -> Self | None:
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
