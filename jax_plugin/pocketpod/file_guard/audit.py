"""Checks each change that Python makes to a file, and raises an error that names its cause."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from pocketpod import os_hooks
from pocketpod.file_guard import policy
from pocketpod.file_guard.policy import File

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


@functools.cache  # An audit hook cannot be removed, so there is only ever one.
def install() -> None:
    handlers: dict[str, Callable[..., None]] = {
        "open": _open,
        "os.truncate": lambda file, _length: policy.check_open(file, os.O_WRONLY),
        "os.remove": functools.partial(policy.check_removal, "delete"),
        "shutil.rmtree": functools.partial(policy.check_removal, "delete"),
        "os.rename": _rename,
        # shutil.move would copy the file if only its rename were refused.
        "shutil.move": lambda old, _new: policy.check_removal("move", old),
        "os.link": policy.note_link,
        **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), _touch),
    }
    is_finalizing = sys.is_finalizing

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if event in handlers:
            try:
                handlers[event](*arguments)
            except (AttributeError, TypeError):
                if not is_finalizing():  # At the very end, Python sets all modules' names to None.
                    raise

    sys.addaudithook(hook)
    os_hooks.wrap("open", _open_in_folder)


def _open(file: File, _mode: object, flags: int) -> None:
    if flags & _WRITING and not isinstance(file, int):
        policy.check_open(file, flags)


def _touch(file: File, *arguments: Any) -> None:
    policy.note_age(file, folder=arguments[-1])


def _rename(old: File, new: File, old_folder: int, new_folder: int) -> None:
    policy.check_removal("replace", new, new_folder)
    policy.check_removal("move", old, old_folder)


def _open_in_folder(
    original: Callable[..., int],
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> int:
    """Wraps `os.open`, whose audit event does not say which folder a path is relative to."""
    if dir_fd is None or not flags & _WRITING:
        return original(path, flags, mode, dir_fd=dir_fd)
    policy.check_open(path, flags, dir_fd)
    with policy.suspended():
        return original(path, flags, mode, dir_fd=dir_fd)
