"""Ensures that no process outlives the launcher, even if the launcher is killed.

A process cannot clean up after its own SIGKILL. So the launcher forks: the child does the work, in
a session of its own, and whichever of the two survives the other kills all remaining descendants.

Every host imports this module, so psutil is imported only by the functions that use it.
"""

import collections
import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def supervise(work: Callable[[int], int]) -> NoReturn:
    """Runs `work` in a forked child, and exits with the code that it returns, as `exit_as` does.

    `work` gets a descriptor that becomes readable when this process dies. Stop signals are
    forwarded to the child, where they stay blocked until `work` unblocks them.
    """
    parent_pipe, write_end = os.pipe()
    _prctl(_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, children leave no exit code.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    worker = os.fork()
    if worker == 0:
        os.close(write_end)
        _work_and_exit(lambda: work(parent_pipe))
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup, for example, ignores SIGHUP.
            signal.signal(number, lambda received, _: _send(worker, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _, status = os.waitpid(worker, 0)
    kill_descendants()
    exit_as(os.waitstatus_to_exitcode(status))


def kill_descendants() -> None:
    """Kills all descendants. A subreaper inherits orphans, even those in another session."""
    while children := _children():
        for child in children:
            _send(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)


def descendants(pid: int) -> list["psutil.Process"]:
    """Returns the processes below `pid`. Each object stays tied to its process, unlike an id."""
    import psutil

    # Process.children raises if any process is unreadable, as other users' are under hidepid.
    children = collections.defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    found = children.pop(pid, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def send_to_all(processes: Iterable["psutil.Process"], number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def wait_for(pids: Iterable[int], seconds: float) -> list[int]:
    """Waits for processes that are not this one's children, and returns those that go on."""
    deadline, running = time.monotonic() + seconds, sorted(pids)
    while (running := [*filter(_is_running, running)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return running


def is_exiting(pid: int) -> bool:
    """Returns whether the process has begun to exit, although it may have no exit code yet."""
    import psutil

    # Linux detaches a process's memory before it closes the sockets that its peers watch.
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().vms == 0
    return False


def is_stopped(pid: int) -> bool:
    """Returns whether a signal or a debugger has stopped the process."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _work_and_exit(work: Callable[[], int]) -> NoReturn:
    code = 1
    try:
        os.setsid()
        _prctl(_SET_CHILD_SUBREAPER, 1)
        code = work()
    except BrokenPipeError:  # Whoever read our output has gone, as `head` does.
        code = -signal.SIGPIPE
    except BaseException:
        traceback.print_exc()
    finally:
        kill_descendants()
        exit_as(code)


def exit_as(code: int) -> NoReturn:
    """Exits with `code`, or dies of the signal if it is negative."""
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        # A core dump of this process would overwrite the child's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
        code = 128 - code  # The first process of a container cannot die of its own signals.
    os._exit(code % 256)


def _is_running(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _children() -> list[int]:
    return [each.pid for each in descendants(os.getpid()) if each.info["ppid"] == os.getpid()]


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
