"""The line from a host to the `pocketpod run` that started it, and what is said on it."""

import contextlib
import dataclasses
import enum
import json
import os
import threading
from typing import Self

NOTICE_SECONDS = 30.0
"""A wait for another host is pointed out after this long."""


class Stage(enum.IntEnum):
    """The steps of starting up. At each, a host waits until all have come to it."""

    STARTED = 0
    INITIALIZE = 1
    DEVICES = 2


@dataclasses.dataclass(frozen=True)
class StageReached:
    stage: int


@dataclasses.dataclass(frozen=True)
class Waiting:
    """For nobody if `hosts` is empty."""

    hosts: list[int]
    what: str = ""
    seconds: float = 0


@dataclasses.dataclass(frozen=True)
class Blocking(Waiting):
    """The other way round: those hosts wait for this one, inside a program, and cannot tell."""


@dataclasses.dataclass(frozen=True)
class Running(Waiting):
    """This host is in a program with those, and has done no work for that many seconds."""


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


Message = StageReached | Waiting | ScriptFailed | JobBroken | ScriptFinished
_MESSAGE_TYPES = {
    kind.__name__: kind
    for kind in (StageReached, Waiting, Blocking, Running, ScriptFailed, JobBroken, ScriptFinished)
}


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    message: Message = _MESSAGE_TYPES[kind](**fields)
    return message


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What the launcher tells a host, through a pipe.

    Other users could read it in an argument, and the host's children would inherit a variable.
    """

    index: int
    count: int
    coordinator: str
    key: str = dataclasses.field(repr=False)
    """The job's key, in hex."""
    fatal_launch: int
    """The program, of those that span hosts, at which to die. Zero for none."""
    messages: int
    stacks: int
    """These two are file descriptors."""

    def to_pipe(self) -> int:
        """Returns the reading end of a new pipe that holds this, for the caller to close."""
        read_end, write_end = os.pipe()
        with open(write_end, "w") as pipe:
            json.dump(dataclasses.astuple(self), pipe)
        return read_end

    @classmethod
    def from_pipe(cls, descriptor: int) -> Self:
        """Reads what `to_pipe` wrote, and closes the descriptor."""
        with open(descriptor) as pipe:
            return cls(*json.load(pipe))


class ControlChannel:
    def __init__(self) -> None:
        self.worker: WorkerConfig | None = None
        """None unless this process was started by `pocketpod run --hosts`."""
        self.has_failed = False
        self._lock = threading.Lock()

    def open(self, worker: WorkerConfig) -> None:
        self.worker = worker
        for descriptor in (worker.messages, worker.stacks):
            os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=self._close)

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
