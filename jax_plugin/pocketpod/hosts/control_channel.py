"""The pipe from a host to the `pocketpod run` that started it, and the messages sent on it."""

import contextlib
import dataclasses
import enum
import faulthandler
import json
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pocketpod import forking
from pocketpod.config import SettingError

NOTICE_SECONDS = 30.0
"""The user is told about a wait for another host once it has lasted this long."""
STACK_SIGNAL = signal.SIGRTMIN + 7
"""This signal makes a host dump its stack. Scripts have their own uses for better known ones."""
HOST_VARIABLE = "_POCKETPOD_HOST"
"""This variable names a `HostFolder` for the Python that a host's command starts."""

_MAX_SUMMARY_LENGTH = 4000
_STDERR = 2


class Stage(enum.IntEnum):
    """The steps of start-up. Each is a barrier, at which a host waits for all others."""

    STARTED = 0
    INITIALIZE = 1
    DEVICES = 2


@dataclasses.dataclass(frozen=True)
class Started:
    """This host is running. If it was forked from a template, the launcher has adopted it."""

    pid: int


@dataclasses.dataclass(frozen=True)
class Claimed:
    """This Python, which the host's command has started, is the one that uses the pod."""

    pid: int


@dataclasses.dataclass(frozen=True)
class StageReached:
    stage: int


@dataclasses.dataclass(frozen=True)
class Waiting:
    """This host has waited `seconds` for `hosts` in `what`. An empty `hosts` ends the wait."""

    hosts: list[int]
    what: str = ""
    seconds: float = 0


@dataclasses.dataclass(frozen=True)
class Blocking(Waiting):
    """`hosts` are waiting for this host inside a program, where they cannot report it."""


@dataclasses.dataclass(frozen=True)
class Running(Waiting):
    """This host is running a program with `hosts`, and has been idle for `seconds`."""


@dataclasses.dataclass(frozen=True)
class Relying(Waiting):
    """This host is idle while one of `hosts` works for it, however long that rightly takes."""


@dataclasses.dataclass(frozen=True)
class Compiling(Waiting):
    """This host compiles a program for `hosts`, so that their wait for it is no stall."""


@dataclasses.dataclass(frozen=True)
class ScriptFailed:
    """The script has raised, or has asked for an exit code other than zero."""

    code: int
    how: str


@dataclasses.dataclass(frozen=True)
class JobBroken:
    cause: str


@dataclasses.dataclass(frozen=True)
class ScriptFinished:
    """None of the user's code is left to run."""


Message = Started | Claimed | StageReached | Waiting | ScriptFailed | JobBroken | ScriptFinished
_MESSAGE_TYPES = {kind.__name__: kind for kind in (*Message.__args__, *Waiting.__subclasses__())}


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    message: Message = _MESSAGE_TYPES[kind](**fields)
    return message


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """The settings that the launcher sends to a host through a nameless file.

    Other users could read the key in an argument, and the host's children would inherit a variable.
    """

    index: int
    count: int
    coordinator: str
    key: str = dataclasses.field(repr=False)
    """The job's key, in hex."""
    fatal_launch: int
    """The host dies at this launch, counting those that span hosts from 1. Zero means never."""
    scratch: str
    """A folder that the hosts of this attempt share, and that no other user can enter."""
    messages: int
    """This and the rest are descriptors, of the control channel, the stack pipe and the output."""
    stacks: int
    stdout: int
    stderr: int

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.messages, self.stacks, self.stdout, self.stderr


@dataclasses.dataclass(frozen=True)
class HostFolder:
    """Holds a host's config and named pipes, for a Python that does not inherit its descriptors."""

    path: Path

    @classmethod
    def of(cls, scratch: str, index: int) -> Self:
        return cls(Path(scratch, f"host-{index}"))

    @property
    def pipes(self) -> tuple[Path, Path]:
        return self.path / "messages", self.path / "stacks"

    def write(self, worker: WorkerConfig) -> None:
        (self.path / "config").write_text(json.dumps(dataclasses.astuple(worker)))

    def open(self) -> WorkerConfig:
        worker = WorkerConfig(*json.loads((self.path / "config").read_text()))
        # Unlike O_WRONLY, this does not wait for a launcher that has died.
        messages, stacks = (os.open(each, os.O_RDWR) for each in self.pipes)
        return dataclasses.replace(worker, messages=messages, stacks=stacks)

    def claim(self) -> bool:
        """Returns True for the first caller only."""
        try:
            (self.path / "claimed").mkdir()
        except FileExistsError:
            return False
        return True


def write_configs(workers: Sequence[WorkerConfig]) -> int:
    """Returns the descriptor of a nameless file that holds `workers`. The caller closes it."""
    with tempfile.TemporaryFile("w") as file:
        json.dump([*map(dataclasses.astuple, workers)], file)
        return os.dup(file.fileno())


def read_configs(descriptor: int) -> list[WorkerConfig]:
    with open(descriptor, closefd=False) as file:
        file.seek(0)
        return [WorkerConfig(*fields) for fields in json.load(file)]


class ControlChannel:
    def __init__(self) -> None:
        self.worker: WorkerConfig | None = None
        """The config is None unless `pocketpod run --hosts` started this process."""
        self.has_failed = False
        self._lock = threading.Lock()
        self._unclaimed: HostFolder | None = None
        forking.after_fork(self._close)

    def attach(self, worker: WorkerConfig) -> None:
        """Makes this process that host."""
        self.worker = worker
        faulthandler.enable(_STDERR)
        faulthandler.register(STACK_SIGNAL, worker.stacks)

    def attach_if_inherited(self) -> None:
        """Makes this process the host whose command has started it, and keeps its children none."""
        if (path := os.environ.pop(HOST_VARIABLE, None)) and self.worker is None:
            self._unclaimed = HostFolder(Path(path))
            self.attach(self._unclaimed.open())

    def claim(self) -> None:
        """Runs before this process joins its job. A host's command can do that only once."""
        if self.worker is None or self._unclaimed is None:
            return
        if not self._unclaimed.claim():
            cause = (
                "started a second Python that uses the pod, and --hosts runs one job. In the "
                "command, put `pocketpod run --hosts` before each such Python instead."
            )
            self.report_failure(2, cause)
            raise SettingError(f"The command of host {self.worker.index} has {cause}")
        self._unclaimed = None
        self.send(Claimed(os.getpid()))

    def report_failure(self, code: int, how: str) -> None:
        if not self.has_failed:
            self.has_failed = True
            self.send(ScriptFailed(code, how))

    def report_exception(self, error: BaseException) -> None:
        """Reports the first line of the error, or all of it if that line ends with a colon."""
        text = next(part for part in traceback.format_exception_only(error) if part[0] != " ")
        first = text.partition("\n")[0]
        summary = text.rstrip() if first.endswith(":") else first
        self.report_failure(1, f"raised {summary[:_MAX_SUMMARY_LENGTH]}")

    def send(self, message: Message) -> None:
        if self.worker is None:
            return
        text = json.dumps([type(message).__name__, dataclasses.asdict(message)])
        rest = f"{text}\n".encode()
        with self._lock, contextlib.suppress(OSError):
            while rest:
                rest = rest[os.write(self.worker.messages, rest) :]

    def _close(self) -> None:
        if self.worker is not None:
            os.close(self.worker.messages)
        self.worker = None


CONTROL_CHANNEL = ControlChannel()
