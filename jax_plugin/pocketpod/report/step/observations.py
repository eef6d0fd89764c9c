"""What a candidate's processes tell the plan.

The plan names a file in each run's environment. The run appends its observations to that file as
lines of JSON, so that they outlast it however it ends.
"""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pocketpod.analysis import sources
from pocketpod.report.document import Document

_VARIABLE = "_POCKETPOD_STEP"
_NOT_THE_USERS = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(os.__file__).parent}{os.sep}"


@dataclasses.dataclass
class Observations:
    step: dict[str, float] = dataclasses.field(default_factory=dict)
    """The ids of the programs that make up the likeliest step, and how often it calls each."""
    step_name: str = ""
    others: dict[str, float] = dataclasses.field(default_factory=dict)
    """The seconds that other programs take for each step, by their names."""
    updates_state: bool = False
    """Whether the step returns arrays like those that it takes."""
    has_stopped: bool = False
    needed_bytes: int | None = None
    """The HBM that the last refused program or array needed."""
    error_source: str = ""
    """The user's line at which an exception ended the script."""
    modules: list[str] = dataclasses.field(default_factory=list)
    """The files of the imported modules. Of an installed package, only the top one is listed."""

    @classmethod
    def read(cls, path: Path) -> Self:
        fields: Document = {"modules": []}
        *whole_lines, _ = path.read_text().split("\n")
        for line in map(json.loads, whole_lines):
            fields |= line | {"modules": fields["modules"] + line.get("modules", [])}
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Request:
    """What the plan asks of a run."""

    path: str
    """The file for the observations."""
    step_name: str | None

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(vars(self))}

    @classmethod
    def inherited(cls) -> Self | None:
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def note(self, **fields: object) -> None:
        """Sets fields of the `Observations`."""
        with open(self.path, "a") as file:
            file.write(json.dumps(fields) + "\n")


def source_of(error: BaseException) -> str:
    """Returns the innermost line that is not pocketpod's or a library's, or an empty string."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        path = frame.f_code.co_filename
        if not (sources.is_installed(path) or path.startswith(_NOT_THE_USERS)):
            return f"{path}:{line}"
    return ""


def module_files() -> Iterator[str]:
    for name, module in [*sys.modules.items()]:
        # An ordinary look-up of the attribute would load a lazy module.
        with contextlib.suppress(AttributeError):
            path = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and not ("." in name and sources.is_installed(path)):
                yield os.path.abspath(path)
