"""Lets the hosts of one machine compile and analyze each program once between them."""

import contextlib
import dataclasses
import fcntl
import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class SharedCompiles:
    """Each piece of work has a file, which the first host to arrive locks until it is done.

    The file holds that host's index in the meantime, and a tuple with the result afterwards.
    """

    folder: Path
    """The launcher makes it for one attempt of the job, and only the job's user can enter it."""
    host: int
    relying_on: Callable[[int, str], AbstractContextManager[None]]

    def once(self, key: object, what: str, compute: Callable[[], T]) -> T:
        """Returns what `compute` has returned on the first host that asked for `key`."""
        path = self.folder / hashlib.sha256(repr(key).encode()).hexdigest()
        with path.open("a+b", buffering=0) as file, self._locked(file, what):
            if not isinstance(saved := _read(file), tuple):
                _write(file, self.host)
                saved = (compute(),)
                _write(file, saved)
        result: T = saved[0]
        return result

    @contextlib.contextmanager
    def _locked(self, file: BinaryIO, what: str) -> Iterator[None]:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = held if isinstance(held := _read(file), int) else self.host
            with self.relying_on(holder, what):
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked process may keep the file open.


def _read(file: BinaryIO) -> object:
    """Returns what the file holds, or None if that is nothing or is not whole."""
    file.seek(0)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        return pickle.loads(file.read())
    return None


def _write(file: BinaryIO, value: object) -> None:
    with contextlib.suppress(OSError):  # With a full disk, every host works for itself.
        file.truncate(0)
        file.write(pickle.dumps(value))
