"""The pipe from a host to the `pocketpod run` that started it, and the messages sent on it."""

import contextlib
import dataclasses
import enum
import json
import os
import threading
from typing import Self

NOTICE_SECONDS = 30.0
"""The user is told about a wait for another host once it has lasted this long."""


class Stage(enum.IntEnum):
    """The steps of start-up. Each is a barrier, at which a host waits for all others."""

    STARTED = 0
    INITIALIZE = 1
    DEVICES = 2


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
    """The settings that the launcher sends to a host through a pipe.

    Other users could read the key in an argument, and the host's children would inherit a variable.
    """

    index: int
    count: int
    coordinator: str
    key: str = dataclasses.field(repr=False)
    """The job's key, in hex."""
    fatal_launch: int
    """The host dies at this launch, counting those that span hosts from 1. Zero means never."""
    messages: int
    stacks: int
    """`messages` and `stacks` are the descriptors of the control channel and the stack pipe."""

    def to_pipe(self) -> int:
        """Returns the read end of a new pipe that holds this config. The caller closes it."""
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
        """The config is None unless `pocketpod run --hosts` started this process."""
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
