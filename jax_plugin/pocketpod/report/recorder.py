"""Records what a process does on the pod, and writes that out during the run and at its end.

It is on under `pocketpod run`, with the setting `report` and with POCKETPOD_FAIL_ON, and costs
nothing otherwise.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from pocketpod import _native, config, forking, topology
from pocketpod.analysis import findings
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.estimate import Estimate
from pocketpod.analysis.findings import Finding, hbm
from pocketpod.analysis.text import printable
from pocketpod.compat import registry
from pocketpod.compat.observation import CompileEvent
from pocketpod.engine.trace import Trace
from pocketpod.hosts.control_channel import CONTROL_CHANNEL
from pocketpod.report import (
    catalog,
    conclusion,
    document,
    files,
    progress,
    real_time,
    run_options,
    runtime_findings,
)
from pocketpod.report.catalog import Catalog
from pocketpod.report.document import Document
from pocketpod.report.run_options import Origin, RunOptions

if TYPE_CHECKING:
    from pocketpod.hosts.job import Job

# A process that is killed cannot write a final record, so it writes its changes periodically.
_TICK_SECONDS = 0.1
# A write is followed by a pause that is this many times as long, which bounds its cost at 2%.
_PAUSE_FOR_EACH_SECOND_OF_WORK = 50
_FEW_HOSTS = 4
_FAIL_ON_VARIABLE = config.RUN_VARIABLES["fail_on"]
_MAX_WRITE_SECONDS = 30


@dataclasses.dataclass
class _WriteSchedule:
    """Says when to write a file again, so that writing takes a small share of the run's time."""

    with_page: bool
    min_pause: float
    due: float = 0.0
    written: object = None
    """The state of the run when it was last written."""


class Recorder:
    def __init__(
        self, run_stats: Callable[[], _native.RunStats], clock: Callable[[], _native.PodClock]
    ) -> None:
        self._settings, self._run_stats, self._clock = config.Settings(), run_stats, clock
        self._expected_seconds: dict[int, float] = {}
        self._job: Job | None = None
        self._pid = forking.process_id()
        self._inherited = RunOptions.inherited()
        is_host = CONTROL_CHANNEL.worker is not None
        self._run_options = self._inherited if is_host else RunOptions.joined(self._pid)
        self._own_options = RunOptions(sys.argv, is_quiet=True)
        """What this process's own variables ask of it, with or without a launcher."""
        self._lock = threading.RLock()
        self._catalog, self._runtime_findings = Catalog(), runtime_findings.RuntimeFindings()
        self._compiles: dict[str, CompileEvent] = {}
        self._request_taken = threading.Condition()
        self._out_of_memory: str | None = None
        self._failure: str | None = None
        self._has_started = False
        self._has_ended = threading.Event()
        self._left_out: list[str] = []
        self._published: tuple[Document, Origin] | None = None
        self._published_codes: set[str] = set()
        self._changes = 0

    @functools.cached_property
    def _part_name(self) -> str:
        """The name is unique, so a script that calls exec leaves two parts: before and after."""
        return str(time.time_ns()) + secrets.token_hex(4)

    @property
    def is_on(self) -> bool:
        is_wanted = self._run_options or self._folder() or config.variable(_FAIL_ON_VARIABLE)
        return bool(is_wanted) and forking.process_id() == self._pid

    def use(self, settings: config.Settings, job: "Job | None") -> None:
        self._settings, self._job = settings, job

    def check_folder(self, settings: config.Settings) -> None:
        """Raises SettingError if the report that `settings` ask for would overwrite a file."""
        try:
            if settings.report:
                files.check(settings.report)
        except OSError as error:
            raise config.SettingError(f"The report cannot be written: {error}") from None

    def start(self) -> None:
        """Starts recording. It is called at the first use of a pod, when the settings are final."""
        with self._lock:
            if self._has_started or not self.is_on:
                return
            self._own_options = RunOptions(sys.argv, True, *run_options.parse_fail_on([]))
            self._has_started = True
        self._run_stats().open()
        if self._run_options and self._run_options.pid is None:
            os.environ.update(self._run_options.with_pid(self._pid).as_variables())
        if self._parts():  # The launcher learns that this process has used the pod.
            with self._lock:
                self._publish(self._report([]), with_page=False)
        if self._folder() or self._parts():
            threading.Thread(
                target=self._keep_publishing, name="pocketpod-report", daemon=True
            ).start()

    @contextlib.contextmanager
    def compiling(self, request: CompileEvent) -> Iterator[None]:
        # jaxlib calls the engine on a thread of its own, where only the program's name identifies
        # the request. So a compile of the same name waits until the engine has taken this one.
        with self._request_taken:
            self._request_taken.wait_for(lambda: request.program not in self._compiles)
            self._compiles[request.program] = request
        is_shown = self._run_options and self._run_options.shows_progress and self._host() == 0
        activity = f"compiling {request.program[:30]} for {max(request.devices, 1):,} devices"
        try:
            with progress.shown(activity) if is_shown else contextlib.nullcontext():
                yield
        finally:
            with self._request_taken:
                if self._compiles.get(request.program) is request:
                    self.take_request(request.program)
        with self._lock:
            self._publish_new_findings(self._runtime_findings.record_compile(request))

    def take_request(self, name: str) -> CompileEvent | None:
        """Removes and returns the request that `compiling` holds for that program, if any."""
        if name not in self._compiles:
            return None
        with self._request_taken:
            self._request_taken.notify_all()
            return self._compiles.pop(name, None)

    def add(
        self,
        key: str,
        estimate: Estimate,
        device_ids: Sequence[int],
        pod: topology.Topology,
        request: CompileEvent | None,
    ) -> int:
        """Analyses a program once per `key`. Returns its index in RunStats, or -1 on failure."""
        self.start()
        key = hashlib.sha256(f"{key} {estimate.name} {pod.serialized}".encode()).hexdigest()[:16]
        if (known := self._catalog.number_of(key)) is not None:
            return known
        called_at, limit = request.called_at if request else "", self._settings.limit_on(pod)
        is_user_code = request is None or runtime_findings.is_user_code(request)

        def analyze() -> catalog.Analyzed:
            context = AnalysisContext(estimate, device_ids, pod, limit, called_at)
            return catalog.analyze(context, is_user_code=is_user_code)

        shared = self._job.shared_compiles if self._job else None
        inputs, what = (key, called_at, limit, is_user_code), f"the analysis of {estimate.name}"
        try:
            analyzed = shared.once(inputs, what, analyze) if shared else analyze()
        except Exception as error:  # A failed analysis must not stop the script.
            _say(f"the report leaves out {estimate.name}, whose analysis failed: {error!r}")
            self._left_out.append(estimate.name)
            with self._lock:
                self._publish(self._report([]), with_page=False)
            return -1
        with self._lock:
            entry = self._catalog.add(key, analyzed, pod)
            self._expected_seconds[entry] = analyzed.data["expected_seconds"]
            self._publish_new_findings(self._catalog.findings_of(entry))
        return entry

    def expected_seconds(self, stats_index: int) -> float | None:
        """Returns the time of a call of the program that `add` has given this index, if any."""
        return self._expected_seconds.get(stats_index)

    def program(self, stats_index: int) -> Document | None:
        """Returns the report's data of the program that `add` has given this index, if any."""
        calls, _, _ = self._run_stats().read()
        with self._lock:
            return self._catalog.program(stats_index, calls)

    def profile(self, trace: Trace) -> bytes:
        """Returns a trace as a serialized XSpace, whether the recorder is on or not."""
        from pocketpod.report.profile import planes  # Most processes never need it.

        try:
            return planes.serialize(trace, lambda note: _say(f"in the profile: {note}"))
        except Exception:  # The host's own planes are still worth having.
            _say(f"the profile has no TPU plane.\n{traceback.format_exc()}")
            return b""

    def record_spanning_read(self, x: jax.Array, hosts: int, *, is_constant: bool) -> None:
        with self._lock:
            self._publish_new_findings(
                self._runtime_findings.record_spanning_read(x, hosts, is_constant=is_constant)
            )

    def record_out_of_memory(self, message: str) -> None:
        self._out_of_memory = message
        self._changes += 1

    def record_failure(self, message: str) -> None:
        """Marks the run as failed, although no exception is going to end it."""
        self._failure = message

    def findings(self) -> tuple[Finding, ...]:
        """Returns the findings of the run so far."""
        return self._findings(self._live_findings())

    def flush(self) -> None:
        """Writes out all that is known by now, for a process that may get no other chance."""
        if self.is_on and self._has_started:
            live = self._live_findings()
            with self._lock:
                self._publish(self._report(live), with_page=True)

    def finish(self, error: BaseException | None) -> int:
        """Writes the final record. `error` is the exception that ended the script, if any.

        Returns:
            The exit code that the process should have in place of zero.
        """
        if not (self.is_on and (self._has_started or self._run_options or error)):
            return 0
        # A watchdog's os._exit must get through while another thread hangs in a write.
        if not self._lock.acquire(timeout=_MAX_WRITE_SECONDS):
            return 1
        try:
            return self._finish(self._report(self._live_findings()), error)
        except Exception:
            _say(f"the report has failed.\n{traceback.format_exc()}")
            return 1  # With 0, --fail-on would let an unchecked run pass.
        finally:
            self._lock.release()

    def _finish(self, report: Document, error: BaseException | None) -> int:
        self._has_ended.set()
        report["outcome"] = "failed" if error else "finished"
        report["error"] = "".join(traceback.format_exception_only(error)).strip() if error else None
        if self._failure and not error:
            report |= {"outcome": "failed", "error": self._failure}
        if parts := self._parts():
            _native.record_exit_code(os.fsencode(files.exit_code_file(parts, self._part_name)))
        if self._own_options.fail_on and _is_overruled(report):
            _say(f"{_FAIL_ON_VARIABLE} fails this run as unchecked, since nothing used the pod.")
            return 1
        if self._parts() or self._job:
            is_written = self._publish(report, with_page=not self._parts())
            return conclusion.check(report, self._own_options, _say) or int(not is_written)
        return conclusion.conclude(report, self._folder(), self._own_options, _say)

    def _keep_publishing(self) -> None:
        schedules = [_WriteSchedule(with_page=False, min_pause=0)] if self._parts() else []
        if self._folder() and not CONTROL_CHANNEL.worker:
            schedules.append(_WriteSchedule(with_page=True, min_pause=1))
        # The hosts of one machine share the allowance of a few.
        crowd = max(CONTROL_CHANNEL.worker.count / _FEW_HOSTS, 1) if CONTROL_CHANNEL.worker else 1
        while not self._has_ended.wait(_TICK_SECONDS * crowd):
            for schedule in schedules:
                with self._lock:
                    state, start = (self._run_stats().read(), self._changes), time.thread_time()
                    is_due = state != schedule.written and time.monotonic() >= schedule.due
                    if not is_due or self._has_ended.is_set():
                        continue
                    if not self._publish(self._report([]), with_page=schedule.with_page):
                        return
                pause = _PAUSE_FOR_EACH_SECOND_OF_WORK * crowd * (time.thread_time() - start)
                schedule.written, schedule.due = (
                    state,
                    time.monotonic() + max(pause, schedule.min_pause),
                )

    def _publish_new_findings(self, found: Iterable[Finding]) -> None:
        """Counts a change, and writes at once for a new code, which may decide the exit code."""
        self._changes += 1
        if not self._parts() or self._has_ended.is_set():
            return
        if any(each.code not in self._published_codes for each in found):
            self._publish(self._report([]), with_page=False)

    def _publish(self, report: Document, *, with_page: bool) -> bool:
        """Writes the launcher's part and, if `with_page`, the report. The lock must be held."""
        parts, folder, job = self._parts(), self._folder(), self._job
        origin = Origin(
            os.getpid(),
            job.id if job else None,
            str(folder) if folder else None,
            has_used_pod=self._has_started and not _is_overruled(report),
        )
        try:
            if parts and (report, origin) != self._published:
                files.write_part(report, parts, self._part_name, **dataclasses.asdict(origin))
            self._published = report, origin
            self._published_codes = {each["code"] for each in report["findings"]}
            if with_page and folder and not CONTROL_CHANNEL.worker:
                files.contribute(report, folder, job.id) if job else files.write(report, folder)
        except OSError as error:
            _say(f"the report could not be written: {error}")
            return False
        return True

    def _report(self, more: list[Finding]) -> Document:
        settings, job = self._settings, self._job
        calls, hbm_bytes, calls_per_sample = self._run_stats().read()
        pod = self._pod()
        with self._lock:
            programs, links = self._catalog.programs(calls), self._catalog.links(calls, pod)
            usages = self._clock().usage_by_program()
        return document.empty(
            settings, self._run_options.command if self._run_options else sys.argv
        ) | {
            "processes": job.store.count if job else 1,
            "reported_by": [self._host()],
            "out_of_memory": self._out_of_memory,
            "peak_hbm_bytes": max(hbm_bytes, default=0),
            "hbm": {"bytes": hbm_bytes, "calls_per_sample": calls_per_sample},
            "links": links,
            "programs": programs,
            "real_time": real_time.measure(programs, usages) if settings.real_time else None,
            "left_out": [*self._left_out],
            "findings": document.listed(self._findings(more)),
        }

    def _findings(self, more: list[Finding]) -> tuple[Finding, ...]:
        calls, hbm_bytes, _ = self._run_stats().read()
        with self._lock:
            found = [*self._catalog.findings(), *self._runtime_findings.findings(), *more]
            called = [each for each in self._catalog.programs(calls) if each["calls"]]
        limit = self._settings.limit_on(self._pod())
        if limit and not any(each.code == "memory-tight" for each in found):
            # No program is tight alone, but one may be with the arrays that the script keeps.
            largest = max(called, key=lambda each: each["memory"]["total_bytes"], default={})
            source = largest.get("source") or sys.argv[0]
            prefetch_bytes = largest["memory"]["prefetch_bytes"] if largest else 0
            found += hbm.run_tight(max(hbm_bytes, default=0), prefetch_bytes, limit, source)
        return findings.ordered(found)

    def _live_findings(self) -> list[Finding]:
        if not (self._has_started and registry.has_backends() and registry.is_selected()):
            return []
        pod = self._pod()
        return [
            *runtime_findings.replicated_arrays(
                self._settings.limit_on(pod) or pod.hbm_bytes_per_device
            )
        ]

    def _pod(self) -> topology.Topology:
        return topology.describe(self._settings.topology, self._settings.slices)

    def _folder(self) -> Path | None:
        folder = self._settings.report
        is_parents = (
            self._inherited and not self._run_options and str(folder) == self._inherited.report
        )
        return None if is_parents else folder

    def _parts(self) -> Path | None:
        """Returns the folder in which a launcher expects this process's part, if one does."""
        return (
            Path(self._run_options.parts) if self._run_options and self._run_options.parts else None
        )

    def _host(self) -> int:
        job = self._job
        return job.index if job else CONTROL_CHANNEL.worker.index if CONTROL_CHANNEL.worker else 0


def _is_overruled(report: Document) -> bool:
    """Returns whether another platform is JAX's default, and has left the pod without a program."""
    is_behind_another = registry.is_selected() and registry.named_platforms()[0] != config.PLATFORM
    return not report["programs"] and bool(is_behind_another or registry.overruling_platform())


def _say(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Either stream may be closed.
        sys.stdout.flush()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        print(f"pocketpod: {printable(text)}", file=sys.stderr, flush=True)
