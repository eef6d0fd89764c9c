"""Decides when this process joins a job and when it leaves."""

import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING

from pocketpod import _native, config, forking, topology
from pocketpod.compat import coordination
from pocketpod.compat.distributed import ProcessInfo
from pocketpod.executors.placement import Host
from pocketpod.hosts.control_channel import CONTROL_CHANNEL, ScriptFinished, Stage, StageReached

if TYPE_CHECKING:
    from pocketpod.hosts.job import Job

MAX_COLOCATED_DEVICES = 64
"""Each CPU device costs threads, so a process with more pod devices gets them only by asking."""
_ABRUPT_EXIT_SECONDS = 5.0


class Membership:
    def __init__(self) -> None:
        self.job: Job | None = None
        self.host: Host | None = None
        """It is None if this process has the whole pod."""
        self._pid = forking.process_id()
        self._has_setting_error = False
        self._left: list[Job] = []
        """The jobs that this process has left. Their arrays can be read until it ends."""

    @property
    def assigned_process(self) -> ProcessInfo | None:
        """The coordinator, process count and index that `pocketpod run` assigned, if any."""
        worker = CONTROL_CHANNEL.worker
        return ProcessInfo(worker.coordinator, worker.count, worker.index) if worker else None

    @property
    def ip(self) -> str:
        return self.job.ip if self.job else "127.0.0.1"

    def cpu_devices(self, settings: config.Settings) -> int:
        """Returns the cpu backend's device count. The default is one per local pod device."""
        store, pod = coordination.current(), topology.describe(settings.topology, settings.slices)
        processes = pod.hosts if settings.as_host is not None else store.count if store else 1
        local = len(pod.sites) // processes
        fitting = local if 1 <= local <= MAX_COLOCATED_DEVICES else 1
        return coordination.chosen_cpu_devices() or fitting

    def note_initializing(self) -> None:
        forking.refuse_in_template()
        CONTROL_CHANNEL.claim()
        CONTROL_CHANNEL.send(StageReached(Stage.INITIALIZE))

    def install_excepthook(self) -> None:
        """Starts noting uncaught exceptions. Call it once `jax.distributed` has several hosts."""
        report = sys.excepthook

        def note_and_report(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            CONTROL_CHANNEL.report_exception(error)
            report(kind, error, trace)

        sys.excepthook = note_and_report

    def join(self, plugin: _native.Plugin, settings: config.Settings) -> None:
        """Joins the job of `jax.distributed`, if there is one. Call it before making a backend."""
        if settings.as_host is not None:
            self._join_absent_hosts(plugin, settings, settings.as_host)
            return
        if (
            CONTROL_CHANNEL.worker
            and CONTROL_CHANNEL.worker.count > 1
            and coordination.current() is None
        ):
            # A pod's devices work without jax.distributed, so the script may not have started it.
            coordination.initialize(privately=settings.pose_as_tpu)
        store = coordination.current()
        if store is None or store.count == 1:
            self.job = None
        elif self.job is None or self.job.store != store:
            self._join_new_job(store, settings, plugin)
        elif self.job.pod != topology.describe(settings.topology, settings.slices):
            raise RuntimeError("A job of several hosts cannot change its topology.")
        self.host = self.job.host if self.job else None
        plugin.join(self.job.sequencer if self.job else None)

    def leave(self) -> bool:
        """Leaves the job. Returns False if `jax.distributed` must not shut down until the exit."""
        store = coordination.current()
        if store is None or store.count == 1:
            return True
        if forking.process_id() != self._pid:
            return False  # A forked child is not a member of the job.
        from pocketpod.hosts.watchdog import exit_with_failure

        if CONTROL_CHANNEL.has_failed and not self._has_setting_error:
            exit_with_failure()
        if _is_failing():
            return False  # The others should hear of the exception, and not that we have left.
        if self.job is None:
            CONTROL_CHANNEL.send(ScriptFinished())
        elif self.job not in self._left:
            self.job.leave()
            self._left.append(self.job)
        return True

    def close(self) -> None:
        """Disconnects from the jobs that it has left. Call it after the last read of an array."""
        while self._left and forking.process_id() == self._pid:
            self._left.pop().close()

    def leave_before_abrupt_exit(self) -> None:
        """Keeps the other hosts of a `pocketpod run` from taking `os._exit(0)` for a crash."""
        if not CONTROL_CHANNEL.worker or threading.current_thread() is not threading.main_thread():
            return
        # A script may call os._exit to get away from a program that is stuck.
        deadline = time.monotonic() + _ABRUPT_EXIT_SECONDS
        while self.job and self.job.sequencer.running():
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        coordination.shutdown_if_shared()
        self.close()

    def _join_absent_hosts(
        self, plugin: _native.Plugin, settings: config.Settings, index: int
    ) -> None:
        if CONTROL_CHANNEL.worker and CONTROL_CHANNEL.worker.count > 1:
            raise config.SettingError("A host of --hosts cannot have the setting as_host as well.")
        pod = topology.describe(settings.topology, settings.slices)
        self.job, self.host = None, Host.of(pod, index, pod.hosts, None)
        plugin.join(_native.LaunchSequencer(plugin.absent_hosts(index, pod.hosts), 0))

    def _join_new_job(
        self, store: coordination.Coordination, settings: config.Settings, plugin: _native.Plugin
    ) -> None:
        from pocketpod.hosts.job import Job  # Most processes never need it.

        CONTROL_CHANNEL.send(StageReached(Stage.DEVICES))
        try:
            self.job = Job(store, settings, self.cpu_devices(settings), plugin)
        except config.SettingError:
            # Every host raises this, and late hosts need the coordinator alive to get that far.
            self._has_setting_error = True
            raise


def _is_failing() -> bool:
    """Returns whether the caller is in a `finally` or `except` block that handles a failure."""
    error = sys.exception()
    return error is not None and not (isinstance(error, SystemExit) and not error.code)
