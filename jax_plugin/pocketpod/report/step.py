"""Finds the step that a script repeats, and ends the run there, for `pocketpod plan`.

The plan names a file in each candidate's environment. The run appends its observations to that file
as lines of JSON, so that they outlast it however it ends.
"""

import atexit
import collections
import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pocketpod.analysis import sources
from pocketpod.report import figures
from pocketpod.report.document import Document

if TYPE_CHECKING:
    from pocketpod.analysis.estimate import Estimate
    from pocketpod.compat.observation import CompileEvent

_VARIABLE = "_POCKETPOD_STEP"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# The fewer signs of a step a program has, the more often it must run before it is taken for one.
_CALLS_OF_TRAINING, _CALLS_OF_INFERENCE, _CALLS_OF_ANYTHING = 2, 10, 1000
_PATIENCE_SECONDS = 5
# A step takes this share of a device's arrays. An evaluation does not take the optimizer's state.
_MOST = 0.75
# A loop may keep each step's metrics, and still count as steady.
_KEPT_SHARE, _KEPT_BYTES = 0.01, 16 << 10


@dataclasses.dataclass
class Observations:
    """What the processes of one run have seen."""

    step: str | None = None
    """The id of the program that is most likely the step, if one has been repeated."""
    others: dict[str, float] = dataclasses.field(default_factory=dict)
    """The seconds that other programs take between two steps, by their names."""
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


def variables(path: Path, name: str | None) -> dict[str, str]:
    """Returns the variables that make a run stop at its step, or at the program called `name`."""
    return {_VARIABLE: json.dumps([str(path), name])}


def _is_named(program: Document, name: str) -> bool:
    """Returns whether `name`, such as "step", "jit_step" or "jit(step)", is the program's."""
    bare = name.strip().replace("(", "_").removesuffix(")")
    return program["name"] in (bare, f"jit_{bare}", f"pmap_{bare}")


def choose(programs: Sequence[Document], seen: Observations, name: str | None) -> Document | None:
    """Returns the step among a run's programs. A run that was not stopped may repeat none."""
    repeated = next((each for each in programs if each["id"] == seen.step), None)
    if repeated and (seen.has_stopped or _matrix_seconds(repeated)):
        return repeated
    eligible = [each for each in programs if not name or _is_named(each, name)]
    if not eligible:
        return None
    largest = max(eligible, key=lambda each: (_matrix_seconds(each), each["expected_seconds"]))
    if repeated and not _matrix_seconds(largest):
        return repeated
    return figures.by_cost([largest, repeated] if repeated else [largest])[0]


def source_of(error: BaseException) -> str:
    """Returns the innermost line that is not pocketpod's or a library's, or an empty string."""
    package = f"{Path(__file__).parents[1]}{os.sep}"
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        path = frame.f_code.co_filename
        if not (sources.is_installed(path) or path.startswith((package, _STANDARD_LIBRARY))):
            return f"{path}:{line}"
    return ""


def _matrix_seconds(program: Document) -> float:
    return float(program["breakdown"]["products"] + program["breakdown"]["kernels"])


@dataclasses.dataclass
class _History:
    program: Document
    returns_state: bool
    """Whether the program returns an array like one that it takes."""
    array_bytes: int = 0
    """What the device held before the last call."""
    clock: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """How often each program had been called by the last call of this one."""


class StepWatcher:
    """Follows the calls of the script's own programs. docs/plan.md gives the rules."""

    def __init__(self, path: Path, name: str | None, program: Callable[[int], Document | None]):
        self._path, self._name, self._program = path, name, program
        self._lock = threading.RLock()
        self._histories: dict[int, _History] = {}
        self._calls = collections.Counter[int]()
        self._repeating_since: float | None = None
        """When a program was first repeated, after the last new one had appeared."""
        self._noted: object = None
        atexit.register(self._note_end)

    @classmethod
    def if_asked_for(cls, program: Callable[[int], Document | None]) -> Self | None:
        """`program` returns the report's data of the program that has an index in RunStats."""
        if _VARIABLE not in os.environ:
            return None
        path, name = json.loads(os.environ[_VARIABLE])
        return cls(Path(path), name, program)

    def watches(
        self, stats_index: int, estimate: "Estimate", request: "CompileEvent | None"
    ) -> bool:
        """Returns whether a new program may be the step, which JAX's own functions are not."""
        program = self._program(stats_index)
        if program is None or (request and not request.defined_at and not self._name):
            return False
        taken, returned = (
            {(spec.shape.element_type, spec.global_dims) for spec in specs if spec.shape.size > 1}
            for specs in (estimate.view.parameters, estimate.view.results)
        )
        self._histories.setdefault(stats_index, _History(program, bool(taken & returned)))
        self._repeating_since = None
        return True

    def note_call(self, stats_index: int, array_bytes: int, wait: Callable[[], None]) -> None:
        with self._lock:
            history = self._histories[stats_index]
            self._calls[stats_index] += 1
            is_last = False
            if self._calls[stats_index] == 1:
                self._repeating_since = None
            elif self._may_be_step(history, array_bytes):
                period = self._calls - history.clock
                self._note_step(stats_index, period)
                is_settled = all(self._calls[i] > 1 for i in period)
                is_last = is_settled and self._has_shown_step(stats_index, array_bytes)
            history.array_bytes, history.clock = array_bytes, self._calls.copy()
        if is_last:
            wait()
            self._stop()

    def note_refusal(self, needed_bytes: int) -> None:
        self._note(needed_bytes=needed_bytes)

    def _may_be_step(self, history: _History, array_bytes: int) -> bool:
        """A loop that initializes a model is no step, and is known by filling the memory."""
        if self._name:
            return _is_named(history.program, self._name)
        kept = max(_KEPT_SHARE * history.program["memory"]["total_bytes"], _KEPT_BYTES)
        return array_bytes <= history.array_bytes + kept

    def _has_shown_step(self, stats_index: int, array_bytes: int) -> bool:
        history = self._histories[stats_index]
        memory = history.program["memory"]
        earlier_results = memory["output_bytes"] - memory["alias_bytes"]
        takes_the_model = memory["argument_bytes"] >= _MOST * (array_bytes - earlier_results)
        calls = _CALLS_OF_ANYTHING
        if takes_the_model and _matrix_seconds(history.program):
            calls = _CALLS_OF_TRAINING if history.returns_state else _CALLS_OF_INFERENCE
        self._repeating_since = self._repeating_since or time.monotonic()
        has_waited = time.monotonic() - self._repeating_since > _PATIENCE_SECONDS
        return bool(self._name) or self._calls[stats_index] >= calls or has_waited

    def _note_step(self, repeated: int, period: collections.Counter[int]) -> None:
        """Notes the costliest program of `period`, the calls since the last one of `repeated`."""
        programs = {i: self._histories[i].program for i in period if self._calls[i] > 1}
        seconds = {i: period[i] * each["expected_seconds"] for i, each in programs.items()}
        step = repeated if self._name else max(seconds, key=seconds.__getitem__)
        others: dict[str, float] = collections.defaultdict(float)
        for i in seconds.keys() - {step}:
            others[programs[i]["name"]] += seconds[i] / period[step]
        if (step, others) != self._noted:
            self._noted = step, others
            self._note(step=programs[step]["id"], others=others)

    def _stop(self) -> None:
        self._note(modules=[*_module_files()], has_stopped=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed.
                stream.flush()
        os._exit(0)  # This finishes the report, and runs no more of the script.

    def _note_end(self) -> None:
        self._note(modules=[*_module_files()])
        if error := getattr(sys, "last_value", None):
            self._note(error_source=source_of(error))

    def _note(self, **fields: object) -> None:
        with self._lock, self._path.open("a") as file:
            file.write(json.dumps(fields) + "\n")


def _module_files() -> Iterator[str]:
    for name, module in [*sys.modules.items()]:
        # An ordinary look-up of the attribute would load a lazy module.
        with contextlib.suppress(AttributeError):
            path = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and not ("." in name and sources.is_installed(path)):
                yield os.path.abspath(path)
