"""Keeps a dry run from overwriting, moving or deleting the files that were there before it.

An audit hook sees each such call of Python's before it has any effect. That is the only place that
is early enough: `np.save` truncates its file before it reads the array.
"""

import contextlib
import errno
import fcntl
import functools
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pocketpod import _native, config

VARIABLE = "_POCKETPOD_DRY_SINCE"
"""Holds the start of a guarded run in nanoseconds, so that its child processes are guarded too."""

_CLOCK_REALTIME_COARSE = 5  # Linux stamps files with this clock, which lags by up to a tick.
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_CACHE_FOLDERS = frozenset(("__pycache__", ".hypothesis"))
_JAX_CACHE_ENTRY = re.compile(r".*-[0-9a-f]{64}-(cache|atime)|\.lockfile")

_Path = str | bytes | os.PathLike[Any] | int
"""A path as an audit event has it. A number is a file descriptor."""


class _Guard:
    def __init__(self) -> None:
        self.since: int | None = None
        """When the guarded run started, or None while there is none."""
        self.is_inherited = False
        self.thread = threading.local()
        self._is_hooked = False
        # A file's time stamps do not always tell, so the run's own doings are remembered.
        self._is_old: dict[str, bool] = {}

    def start(self, since: int) -> None:
        self.since, self._is_old = since, {}
        if self._is_hooked:
            return
        self._is_hooked = True  # An audit hook cannot be removed.
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.truncate": lambda path, _length: self._overwrite(_resolved(path)),
            "os.remove": self._delete,
            "shutil.rmtree": self._delete,
            "os.rename": self._rename,
            # shutil.move would copy the file if only its rename were refused.
            "shutil.move": lambda old, _new: self._spare("move", _entry(old, None)),
            **dict.fromkeys(("os.chmod", "os.chown", "os.link", "os.utime"), self._touch),
        }

        def hook(event: str, arguments: tuple[object, ...]) -> None:
            if event in handlers and self.since and not getattr(self.thread, "is_lifted", False):
                handlers[event](*arguments)

        sys.addaudithook(hook)
        os.open = _with_whole_paths(os.open)

    def _open(self, path: _Path, _mode: object, flags: int) -> None:
        if isinstance(path, int) or not flags & _WRITING:
            return
        file = _resolved(path)
        if not os.path.lexists(file):
            self._is_old[file] = False
        elif flags & os.O_EXCL or flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND:
            self._touch(file)
        else:
            self._overwrite(file)

    def _touch(self, path: _Path, *_: object) -> None:
        file = _resolved(path)
        if self._was_there(file):
            self._is_old[file] = True

    def _overwrite(self, file: str) -> None:
        # An empty file, such as a lock, has nothing to lose.
        if self._is_guarded(file):
            if os.path.getsize(file) and not _is_our_output(file):
                raise _refusal("overwrite", file)
            self._is_old[file] = False

    def _delete(self, path: _Path, folder: int | None) -> None:
        self._spare("delete", _entry(path, folder))

    def _rename(self, old: _Path, new: _Path, old_folder: int, new_folder: int) -> None:
        target = _entry(new, new_folder)
        self._spare("replace", target)
        self._spare("move", _entry(old, old_folder))
        self._is_old[target] = False

    def _spare(self, verb: str, entry: str) -> None:
        """Raises if `entry` is a guarded file, or a folder that has one."""
        if self._is_guarded(entry):
            raise _refusal(verb, entry)
        for parent, folders, files in () if os.path.islink(entry) else os.walk(entry):
            for file in (os.path.join(parent, name) for name in (*files, *folders)):
                if self._is_guarded(file):
                    raise _refusal(verb, file)

    def _is_guarded(self, file: str) -> bool:
        return self._was_there(file) and not _is_cached(Path(file))

    def _was_there(self, file: str) -> bool:
        """Whether this is a regular file or a link from before the run."""
        try:
            facts = os.lstat(file)
        except OSError:
            return False
        if not (stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)):
            return False
        born = _native.birth_time_ns(os.fsencode(file)) or facts.st_ctime_ns
        return self._is_old.get(file, min(born, facts.st_ctime_ns) <= (self.since or 0))


_guard = _Guard()


def follow(settings: config.Settings) -> None:
    """Starts or stops guarding, as `settings` ask, in this process and those that it starts."""
    names_mode = settings.mode != "auto" or config.SETTINGS["mode"].variable in os.environ
    if _guard.is_inherited and not (names_mode or settings.dry_overwrite):
        return  # It is still a part of the dry run, although `configure` has not told it so.
    if settings.mode != "dry" or settings.dry_overwrite:
        _guard.since = None
        os.environ.pop(VARIABLE, None)
    elif _guard.since is None:
        since = time.time_ns()
        while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= since:
            time.sleep(0.001)  # From then on, every new file has a later time stamp.
        os.environ[VARIABLE] = str(since)
        _guard.start(since)


def inherit() -> None:
    """Starts guarding a process that a guarded one has started."""
    _guard.is_inherited = True
    _guard.start(int(os.environ[VARIABLE]))


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Lets this thread change any file, as pocketpod does with its own report."""
    before, _guard.thread.is_lifted = getattr(_guard.thread, "is_lifted", False), True
    try:
        yield
    finally:
        _guard.thread.is_lifted = before


def _with_whole_paths(os_open: Callable[..., int]) -> Callable[..., int]:
    """Wraps `os.open`, whose audit event does not say which folder a path is relative to."""

    @functools.wraps(os_open)
    def opened(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is None or not flags & _WRITING:
            return os_open(path, flags, mode, dir_fd=dir_fd)
        sys.audit("open", _entry(path, dir_fd), None, flags)
        with lifted():
            return os_open(path, flags, mode, dir_fd=dir_fd)

    os.supports_dir_fd.add(opened)
    return opened


def _resolved(path: _Path) -> str:
    """Returns the absolute path of the file that opening `path` would reach."""
    return os.path.realpath(f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path))


def _entry(path: _Path, folder: int | None) -> str:
    """Like `_resolved`, but a link stands for itself. `folder` is a call's `dir_fd`."""
    start = "" if folder is None or folder < 0 else _resolved(folder)
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)))  # type: ignore[arg-type]
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _is_our_output(file: str) -> bool:
    """Whether a shell has emptied the file for our output, so that /dev/stdout can be opened."""
    return any(
        file == _resolved(descriptor) and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
        for descriptor in (1, 2)
    )


def _is_cached(file: Path) -> bool:
    if _JAX_CACHE_ENTRY.fullmatch(file.name):
        return True
    users = Path(
        os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    )
    here = Path(os.path.realpath("/proc/self/cwd"))
    return any(
        folder.name in _CACHE_FOLDERS or folder == users or os.path.exists(folder / "CACHEDIR.TAG")
        for folder in file.parents
        if not here.is_relative_to(folder)  # A project may itself lie within a cache.
    )


def _refusal(verb: str, file: str) -> PermissionError:
    flag = config.SETTINGS["dry_overwrite"]
    return PermissionError(
        errno.EPERM,
        f"A dry run does not {verb} a file that was there before it. Give the run a folder of its "
        f"own, or allow that with {flag.flag} ({flag.variable}=1). The file is",
        file,
    )
