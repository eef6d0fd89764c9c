"""Lets one process own a host's chips, as libtpu's lock file does.

A machine may run many pods. So a host is a process with its `multiprocessing` workers, and theirs.
They are known by the authentication key that all of them inherit, and that no other command does.
The lock is an abstract socket named after that key, which the kernel frees when its owner ends.
"""

import contextlib
import errno
import hashlib
import multiprocessing
import os
import socket
import struct
import time

from pocketpod import forking
from pocketpod.errors import ChipsInUseError

_CREDENTIALS = struct.Struct("iII")  # This is struct ucred, which starts with the process id.
_ATTEMPTS, _PAUSE_SECONDS = 100, 0.01


class ChipLock:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._is_forked = False
        forking.after_fork(self._leave_to_parent)

    def acquire(self) -> None:
        """Takes the chips until this process ends, or raises ChipsInUseError."""
        # An attempt fails without an owner if another process is just taking the lock, or ending.
        for _ in range(_ATTEMPTS):
            if self._descriptor is not None:
                return
            if pid := owner():
                # Two commands whose scripts set the same key are still two hosts.
                if is_worker() or self._is_forked or _is_descendant(pid):
                    raise ChipsInUseError.by(pid)
                return
            if _takes_some_chips() or self._try_to_bind():
                return
            time.sleep(_PAUSE_SECONDS)
        raise ChipsInUseError.by(None)

    def _try_to_bind(self) -> bool:
        """Returns False if another process has the lock."""
        try:
            lock = socket.create_server(_address(), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        except OSError as error:
            return error.errno != errno.EADDRINUSE  # A sandbox without sockets gets no lock.
        self._descriptor = lock.detach()
        return True

    def _leave_to_parent(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._is_forked = None, True


def owner() -> int | None:
    """Returns the id of the process that has this host's chips, if there is one."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(_address())
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[0])
    return None


def is_worker() -> bool:
    return multiprocessing.parent_process() is not None or is_importing_script()


def is_importing_script() -> bool:
    """Returns whether this is a new worker that is importing its parent's script again."""
    has_its_name = multiprocessing.current_process().name != "MainProcess"
    return has_its_name and multiprocessing.parent_process() is None


def _address() -> str:
    # Every user can list the sockets' names, so the key itself must not show.
    digest = hashlib.sha256(b"pocketpod chips" + multiprocessing.current_process().authkey)
    return f"\0pocketpod-chips-{digest.hexdigest()[:32]}"


def _is_descendant(pid: int) -> bool:
    import psutil

    return any(child.pid == pid for child in psutil.Process().children(recursive=True))


def _takes_some_chips() -> bool:
    """Returns whether libtpu would take no lock, because the process asks for a part of a host."""
    names = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
    return next(filter(None, map(os.environ.get, names)), "2,2,1") != "2,2,1"
