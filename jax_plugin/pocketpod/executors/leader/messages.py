"""The messages between a leader and its followers. docs/transfer-protocol.md describes them."""

import dataclasses
import itertools
import json
import os
import struct
import traceback
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from pocketpod import _native
from pocketpod.errors import error

LAUNCHES, READS = _native.LAUNCH_TOPIC, _native.LAUNCH_TOPIC + 1
"""These two topics are fixed. The answer to each read comes on a topic of its own."""

_HEADER_SIZE = struct.Struct("<Q")
_POLL_MILLISECONDS = 60_000


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A follower's arguments for the launch at which the hosts have just met."""

    arguments: list[int | list[int] | None]
    """Each is the number of a whole array, or for each device the index of a shard among the
    message's arrays, or None if it is uncomputed.
    """
    released: list[int]
    """The numbers of the arrays that the follower has dropped since its last launch."""


@dataclasses.dataclass(frozen=True)
class Results:
    """The launch has ended. Each number stands for a whole array, which the leader now keeps."""

    results: list[int | None]
    joined: list[tuple[int, int]]
    """Each parameter whose shards the leader has joined and kept, with that array's number."""


@dataclasses.dataclass(frozen=True)
class Call:
    """The follower is to call this callback of the program on the message's arrays."""

    callback: int


@dataclasses.dataclass(frozen=True)
class Returned:
    """The message's arrays are what the callback has returned."""


@dataclasses.dataclass(frozen=True)
class Read:
    """The follower wants the shard of the device at `position` among the array's devices."""

    array: int
    position: int
    topic: int


@dataclasses.dataclass(frozen=True)
class Shard:
    """The message's one array is the shard of the devices at all these positions."""

    positions: list[int]


@dataclasses.dataclass(frozen=True)
class Failed:
    """The sender has this error, which starts with its code, in place of an answer."""

    text: str

    @classmethod
    def of(cls, cause: BaseException) -> Self:
        if isinstance(cause, jax.errors.JaxRuntimeError):
            return cls(str(cause))
        return cls(f"INTERNAL: {''.join(traceback.format_exception(cause))}")

    def as_error(self) -> Exception:
        exception: Exception = jax.errors.JaxRuntimeError(self.text)
        return exception


Message = Arguments | Results | Call | Returned | Read | Shard | Failed
_TYPES = {kind.__name__: kind for kind in Message.__args__}


@dataclasses.dataclass(frozen=True)
class Received:
    host: int
    message: Message
    arrays: list[NDArray[Any]]


class Messenger:
    """Sends and receives messages on the connections of a job. Any thread may use it."""

    def __init__(self, job: _native.Job) -> None:
        self._job, self._pid = job, os.getpid()
        self._topics = itertools.count(READS + 1)

    def new_topic(self) -> int:
        return next(self._topics)

    def send(
        self,
        hosts: Sequence[int],
        topic: int,
        message: Message,
        arrays: Sequence[NDArray[Any]] = (),
    ) -> None:
        if os.getpid() != self._pid:
            raise error(
                "FAILED_PRECONDITION",
                "This process was forked from a host, and cannot fetch an array that another host "
                "has computed. Read it before the fork.",
            )
        types = [(array.dtype.name, array.shape) for array in arrays]
        header = json.dumps([type(message).__name__, vars(message), types]).encode()
        data = b"".join([_HEADER_SIZE.pack(len(header)), header, *(a.tobytes() for a in arrays)])
        for host in hosts:
            self._job.post(host, topic, data)

    def receive(self, host: int | None, topic: int) -> Received:
        """Waits for a message from `host`, or from any host. Raises if none can come any more."""
        while (taken := self._job.take(host, topic, _POLL_MILLISECONDS)) is None:
            pass
        sender, data = taken
        end = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
        kind, fields, types = json.loads(data[_HEADER_SIZE.size : end])
        arrays: list[NDArray[Any]] = []
        for dtype, shape in types:
            arrays.append(np.ndarray(shape, np.dtype(dtype), data, end))
            end += arrays[-1].nbytes
        return Received(sender, _TYPES[kind](**fields), arrays)
