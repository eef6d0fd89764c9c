"""Asks the guard's policy, which `xla_plugin/file_guard/policy.h` describes, about a change."""

import contextlib
import ctypes
import errno
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LIBRARY = Path(__file__).with_name("libpocketpod_file_guard.so")

File = str | bytes | os.PathLike[Any] | int
"""A path, or the descriptor of an open file."""

_AT_FDCWD = -100


class _Refusal(ctypes.Structure):
    _fields_ = (("reason", ctypes.c_char * 256), ("file", ctypes.c_char * 4096))


def guard_since(nanoseconds: int) -> None:
    """Guards the files that were made until that time. Zero stops the guard."""
    _library().PocketpodGuardSince(ctypes.c_int64(nanoseconds))


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Lets this thread change any file, as pocketpod does with its own report."""
    before = _library().PocketpodLiftGuard(True)
    try:
        yield
    finally:
        _library().PocketpodLiftGuard(before)


def check_open(file: File, flags: int, folder: int | None = None) -> None:
    """Raises PermissionError if the run may not call `os.open(file, flags, dir_fd=folder)`."""
    _check(_library().PocketpodRefusesOpen, file, folder, flags)


def check_removal(verb: str, file: File, folder: int | None = None) -> None:
    """Raises PermissionError if the run may not take away this file, link or whole folder."""
    _check(_library().PocketpodRefusesRemoval, file, folder, verb.encode())


def _check(refuses: Callable[..., bool], file: File, folder: int | None, how: int | bytes) -> None:
    name = os.fsencode(f"/proc/self/fd/{file}" if isinstance(file, int) else file)
    refusal = _Refusal()
    if refuses(
        _AT_FDCWD if folder is None or folder < 0 else folder, name, how, ctypes.byref(refusal)
    ):
        raise PermissionError(errno.EPERM, refusal.reason.decode(), os.fsdecode(refusal.file))


@functools.cache
def _library() -> ctypes.CDLL:
    """Where the library is preloaded, this is that same copy, with the same state."""
    library = ctypes.CDLL(str(LIBRARY))
    for name in ("PocketpodLiftGuard", "PocketpodRefusesOpen", "PocketpodRefusesRemoval"):
        getattr(library, name).restype = ctypes.c_bool
    return library
