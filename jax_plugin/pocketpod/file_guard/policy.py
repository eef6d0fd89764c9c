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


def start(nanoseconds: int, run_id: int) -> int:
    """Guards files made up to the Unix time `nanoseconds`. Returns the id of the run it joins."""
    return int(_library().PocketpodStartGuard(ctypes.c_int64(nanoseconds), run_id))


def stop() -> None:
    _library().PocketpodStopGuard()


def keep_journal(file: File) -> None:
    """Has the run append each path that it makes, and a null byte, to an existing file.

    Files in caches are left out.
    """
    _library().PocketpodKeepJournal(*_locate(file, None))


def adopt(file: File) -> None:
    """Lets the run change a file as if it had made it."""
    _library().PocketpodAdopt(*_locate(file, None))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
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
    """Raises PermissionError if the run may not remove this file, link or whole folder."""
    _check(_library().PocketpodRefusesRemoval, file, folder, verb.encode())


def note_age(file: File, folder: int | None = None) -> None:
    """Records that a file is old, before an allowed change such as chmod makes it look new."""
    _library().PocketpodNoteAge(*_locate(file, folder))


def note_link(old: File, new: File, old_folder: int, new_folder: int) -> None:
    """Records a hard link that is about to be made, since it may give an old file a new name."""
    _library().PocketpodNoteLink(*_locate(old, old_folder), *_locate(new, new_folder))


def _check(refuses: Callable[..., bool], file: File, folder: int | None, how: int | bytes) -> None:
    refusal = _Refusal()
    if refuses(*_locate(file, folder), how, ctypes.byref(refusal)):
        raise PermissionError(errno.EPERM, refusal.reason.decode(), os.fsdecode(refusal.file))


def _locate(file: File, folder: int | None) -> tuple[int, bytes | None]:
    if isinstance(file, int):
        return file, None
    return _AT_FDCWD if folder is None or folder < 0 else folder, os.fsencode(file)


@functools.cache
def _library() -> ctypes.CDLL:
    """Returns the preloaded library if there is one, since its state is the one that counts."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "PocketpodStartGuard"):
        library = ctypes.CDLL(str(LIBRARY))
    for name in ("PocketpodLiftGuard", "PocketpodRefusesOpen", "PocketpodRefusesRemoval"):
        getattr(library, name).restype = ctypes.c_bool
    return library
