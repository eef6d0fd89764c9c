"""Lets the hosts of one machine compile each program once, through a folder of their launcher's."""

import contextlib
import dataclasses
import fcntl
import hashlib
import marshal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, TypeVar

from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled

T = TypeVar("T")

# XLA calls Python functions for these while it compiles, and every host has its own.
_PER_HOST_OPS = frozenset(("CustomSPMDPartitioning", "InspectSharding"))


@dataclasses.dataclass(frozen=True)
class SharedCompiles:
    """Each program has a file, which the first host to arrive locks until it has compiled.

    The file holds that host's index in the meantime, and the output of the compile afterwards.
    """

    folder: Path
    host: int
    relying_on: Callable[[int, str], AbstractContextManager[None]]

    def build(
        self,
        key: object,
        program: Program,
        make: Callable[[Compiled], T],
        save: Callable[[T], Compiled],
    ) -> T:
        """Returns `make` of what a host has saved for `key`. The first host compiles and saves."""
        if not _PER_HOST_OPS.isdisjoint(program.op_names):
            return make(Compiled())
        path = self.folder / hashlib.sha256(repr(key).encode()).hexdigest()
        with path.open("a+b", buffering=0) as file, self._locked(file, program.name):
            if not isinstance(saved := _read(file), tuple):
                _write(file, self.host)
                built = make(Compiled())
                _write(file, dataclasses.astuple(save(built)))
                return built
        return make(Compiled(*saved))

    @contextlib.contextmanager
    def _locked(self, file: BinaryIO, name: str) -> Iterator[None]:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = held if isinstance(held := _read(file), int) else self.host
            with self.relying_on(holder, f"the compile of {name}"):
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked process may keep the file open.


def _read(file: BinaryIO) -> object:
    """Returns what the file holds, or None if that is nothing or is not whole."""
    file.seek(0)
    with contextlib.suppress(EOFError, ValueError):
        return marshal.loads(file.read())
    return None


def _write(file: BinaryIO, value: int | tuple[str | bytes, ...]) -> None:
    with contextlib.suppress(OSError):  # With a full disk, every host compiles for itself.
        file.truncate(0)
        file.write(marshal.dumps(value))
