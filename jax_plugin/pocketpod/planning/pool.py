"""Runs a plan's candidates side by side, as many as the machine's cores and memory allow."""

import contextlib
import dataclasses
import os
import select
import signal
import subprocess
import time

import psutil

from pocketpod import _native
from pocketpod.launch import process_tree
from pocketpod.planning.progress import Progress
from pocketpod.planning.script import Run, Script
from pocketpod.planning.sweep import Sweep, Trial

_TICK_SECONDS = 0.5
# A run is expected to take as much memory as the largest so far, and at least this much.
_LEAST_RUN_BYTES = 1 << 30
_RESERVE_BYTES = 256 << 20
# A run that has shown its step, or has been told to end, gets this long to write its report.
_GRACE_SECONDS = 5


@dataclasses.dataclass(eq=False)
class _Process:
    trial: Trial
    run: Run
    popen: "subprocess.Popen[bytes]"
    deadline: float
    has_stopped: bool = False
    is_terminated: bool = False
    resident_bytes: int = 0

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
        """Kills the run's group, and reaps those of its members that have become our children."""
        self.send(signal.SIGKILL)
        self.popen.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self.popen.pid, 0)


class Pool:
    """Starts, watches and ends the processes of a sweep's trials.

    A pool must run under `process_tree.supervise`, which blocks the signals that stop a plan.
    """

    def __init__(self, sweep: Sweep, script: Script, jobs: int) -> None:
        self._sweep, self._script, self._jobs = sweep, script, jobs
        self._running: list[_Process] = []
        self._run_bytes = _LEAST_RUN_BYTES

    def run(self, parent_pipe: int, show: Progress) -> int | None:
        """Runs all trials. Returns the signal that has interrupted them, if one has."""
        awaited = {*process_tree.STOP_SIGNALS, signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            while True:
                while self._has_room() and (trial := self._sweep.take()):
                    self._start(trial)
                if not self._running:
                    return None
                show(self._trials())
                received = signal.sigtimedwait(awaited, _TICK_SECONDS)
                for process in [*self._running]:
                    if process.popen.poll() is None:
                        self._watch(process)
                    else:
                        self._conclude(process)
                        show(self._trials(), process.trial)
                if received and received.si_signo != signal.SIGCHLD:
                    return received.si_signo
                if select.select([parent_pipe], [], [], 0)[0]:
                    return signal.SIGKILL
                self._relieve_memory()
        finally:
            for process in self._running:
                process.kill()

    def _trials(self) -> list[Trial]:
        return [each.trial for each in self._running]

    def _has_room(self) -> bool:
        if not self._running:
            return True
        growth = sum(self._run_bytes - each.resident_bytes for each in self._running)
        needed = growth + self._run_bytes + _RESERVE_BYTES
        return len(self._running) < self._jobs and needed <= _native.available_machine_bytes()

    def _start(self, trial: Trial) -> None:
        run = self._script.prepare(trial)
        with run.output.open("wb") as output:
            popen = subprocess.Popen(
                run.command,
                env=run.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
            )
        self._running.append(
            _Process(trial, run, popen, time.monotonic() + self._script.time_limit)
        )

    def _watch(self, process: _Process) -> None:
        with contextlib.suppress(psutil.Error):
            tree = psutil.Process(process.popen.pid), *process_tree.descendants(process.popen.pid)
            process.resident_bytes = sum(each.memory_info().rss for each in tree)
        self._run_bytes = max(self._run_bytes, process.resident_bytes)
        now = time.monotonic()
        # A shell script may go on after its Python has been stopped.
        if not process.has_stopped and process.run.observations().has_stopped:
            process.has_stopped, process.deadline = True, now + _GRACE_SECONDS
        if now >= process.deadline:
            process.send(signal.SIGKILL if process.is_terminated else signal.SIGTERM)
            process.is_terminated, process.deadline = True, now + _GRACE_SECONDS

    def _conclude(self, process: _Process) -> None:
        self._running.remove(process)
        process.kill()  # The script's workers may have outlived it.
        result = process.run.conclude(process.popen.returncode, has_timed_out=process.is_terminated)
        self._sweep.record(process.trial, result)

    def _relieve_memory(self) -> None:
        """Takes back the newest run if the machine is about to run out. It starts again later."""
        if len(self._running) > 1 and _native.available_machine_bytes() < _RESERVE_BYTES:
            process = self._running.pop()
            process.kill()
            self._sweep.put_back(process.trial)
