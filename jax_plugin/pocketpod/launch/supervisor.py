"""Runs a child process that its user can treat as if it were this one.

The two share a process group, and so a terminal. A signal for the group, such as Ctrl-C, reaches
the child directly, and a signal for this process alone is forwarded, so the child gets each once.
A third process, the signal probe, tells the two apart, because it gets only the group's signals.

If the child is no Python script, and a forwarded signal ends it, the processes that it has left
behind get that signal too.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pocketpod.launch import process_tree
from pocketpod.launch.command import Command

if TYPE_CHECKING:
    import psutil

_JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A program that starts others counts on these signals reaching them without its help.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


def run(exec_child: Callable[[], NoReturn], command: Command, scratch: Path) -> int:
    """Returns the child's exit code, or minus the signal that it died of. Leaves signals blocked.

    `command` is what `exec_child` starts. If this process is killed, the child is too, and the
    folder `scratch` is removed.
    """
    parent, signals = os.getpid(), signal.valid_signals()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # If SIGCHLD is ignored, children leave no exit code.
    sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with _start_probe(command.argv[bool(command.python) :], scratch) as probe:
        if (child := os.fork()) == 0:
            try:
                process_tree.die_with_parent()
                if os.getppid() == parent:
                    signal.signal(signal.SIGCHLD, sigchld_handler)
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    exec_child()
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        _release_stdin_and_stdout()
        held: tuple[int, list[psutil.Process]] | None = None
        while (code := _poll(child)) is None:
            number = signal.sigwait(signals)
            if number == signal.SIGCHLD or _child_got_signal(child, number, probe):
                continue
            # A script sees to its own subprocesses, but a shell passes no signal on.
            below = [] if command.is_script else process_tree.descendants(child)
            os.kill(child, number)
            if number in _FROM_TERMINAL:
                process_tree.send_to_all(below, number)
            else:
                held = number, below
        if held and (code == -held[0] or held[0] in process_tree.STOP_SIGNALS):
            process_tree.send_to_all(held[1], held[0])
        probe.kill()
    return code


def _start_probe(arguments: Sequence[str], scratch: Path) -> "subprocess.Popen[bytes]":
    """Starts the probe with the child's arguments, so that `pkill -f` hits both or neither."""
    with Path(__file__).with_name("signal_probe.py").open("rb") as file:
        code = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", f"/proc/self/fd/{code}", *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[code],
            env={**os.environ, "SCRATCH": str(scratch)},
        )
    finally:
        os.close(code)


def _release_stdin_and_stdout() -> None:
    """Drops this process's copies, so that a pipe's other end sees the child close its own."""
    with open(os.devnull, "r+b") as null:
        for stream in filter(None, (sys.__stdin__, sys.__stdout__)):
            os.dup2(null.fileno(), stream.fileno())


def _poll(child: int) -> int | None:
    changed, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
    if changed and not os.WIFSTOPPED(status):
        return os.waitstatus_to_exitcode(status)
    if changed and (number := os.WSTOPSIG(status)) in _JOB_CONTROL:
        # The shell takes its terminal back only when this process stops too.
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    return None


def _child_got_signal(child: int, number: int, probe: "subprocess.Popen[bytes]") -> bool:
    """Returns whether the signal that this process has just received went to the child too."""
    assert probe.stdin
    assert probe.stdout
    with contextlib.suppress(BrokenPipeError):
        probe.stdin.write(bytes([number]))
    return probe.stdout.read(1) == b"1" and os.getpgid(child) == os.getpgrp()
