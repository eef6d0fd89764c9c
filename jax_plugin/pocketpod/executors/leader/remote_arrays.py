"""The whole arrays that a leader keeps for its followers, and their references to them."""

import collections
import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax

from pocketpod.executors.leader import messages
from pocketpod.executors.leader.messages import Failed, Messenger, Read, Shard
from pocketpod.executors.leader.whole_arrays import Array, WholeArray

RelyingOn = Callable[[int, str], AbstractContextManager[None]]
"""Returns a context during which this host is known to need that host, for what the text names."""


@dataclasses.dataclass
class _Entry:
    array: WholeArray
    holders: int


class ArrayServer:
    """Keeps each array until every follower has released it, and answers their reads."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._numbers = itertools.count()
        self._entries: dict[int, _Entry] = {}
        # Python starts no thread once it exits, and an exit handler may still run programs.
        self._thread = threading.Thread(target=self._serve, name="pocketpod-arrays", daemon=True)
        self._thread.start()

    def __getitem__(self, number: int) -> WholeArray:
        return self._entries[number].array

    @property
    def is_needed(self) -> bool:
        """Whether another host may still read an array."""
        return bool(self._entries)

    def add(self, array: WholeArray, holders: int) -> int:
        number = next(self._numbers)
        self._entries[number] = _Entry(array, holders)
        return number

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            entry = self._entries[number]
            entry.holders -= 1
            if entry.holders == 0:
                del self._entries[number]

    def join(self) -> None:
        """Waits for the thread's end, which comes when the job's connections are closed."""
        self._thread.join()

    def _serve(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            while True:
                request = self._messenger.receive(None, messages.READS)
                assert isinstance(request.message, Read)
                self._answer(request.host, request.message)

    def _answer(self, host: int, read: Read) -> None:
        try:
            array = self[read.array]
            answer = Shard(array.replicas_of(read.position))
            self._messenger.send([host], read.topic, answer, array.shards([read.position]))
        except Exception as cause:
            self._messenger.send([host], read.topic, Failed.of(cause))


class ArrayClient:
    """A follower's side of one leader's `ArrayServer`."""

    def __init__(self, messenger: Messenger, leader: int, relying_on: RelyingOn) -> None:
        self._messenger, self._leader, self._relying_on = messenger, leader, relying_on
        self._released = collections.deque[int]()
        self.release = self._released.append

    def take_released(self) -> list[int]:
        """Returns the arrays that were dropped since the last call, for the leader to hear of."""
        return [self._released.popleft() for _ in range(len(self._released))]

    def fetch(self, number: int, position: int) -> tuple[Array, list[int]]:
        """Returns the shard at `position`, and all positions that have that very shard."""
        topic = self._messenger.new_topic()
        self._messenger.send([self._leader], messages.READS, Read(number, position, topic))
        with self._relying_on(self._leader, "the read of an array that it has computed"):
            answer = self._messenger.receive(self._leader, topic)
        if isinstance(answer.message, Failed):
            raise answer.message.as_error()
        assert isinstance(answer.message, Shard)
        return answer.arrays[0], answer.message.positions


class RemoteArray:
    """A follower's reference to a `WholeArray`, which its leader keeps while this lives."""

    __slots__ = ("_client", "_fetched", "number")

    def __init__(self, client: ArrayClient, number: int) -> None:
        self._client, self.number = client, number
        self._fetched: dict[int, weakref.ref[Array]] = {}

    def __del__(self) -> None:
        self._client.release(self.number)

    def shard(self, position: int) -> Array:
        """Fetches a shard, unless a replica of it is still in use here."""
        if position in self._fetched and (known := self._fetched[position]()) is not None:
            return known
        values, replicas = self._client.fetch(self.number, position)
        self._fetched.update(dict.fromkeys(replicas, weakref.ref(values)))
        return values
