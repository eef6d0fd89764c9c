"""The object that the C++ plugin calls, from xla_plugin/python/python_engine.cc."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from pocketpod import _native, topology
from pocketpod.analysis import summary
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.estimate import Estimate
from pocketpod.analysis.memory.usage import Footprint
from pocketpod.compat import xla
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.observation import CompileEvent
from pocketpod.compat.thread_guard import ThreadGuard
from pocketpod.compiler import partitioning, pipeline, serialization
from pocketpod.compiler.estimator import Estimator
from pocketpod.compiler.options import Options
from pocketpod.compiler.passes.lower_runtime_asserts import AssertCallback
from pocketpod.compiler.passes.round_like_tpu import CONTRACTIONS
from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.config import Settings
from pocketpod.engine import cache, out_of_memory
from pocketpod.engine.cache import SingleDeviceCache
from pocketpod.engine.compiled_program import CompiledProgram
from pocketpod.engine.dry_reads import DryReads
from pocketpod.engine.shared_compiles import SharedCompiles
from pocketpod.engine.trace import Trace, TracedExecutable, TracedLaunch
from pocketpod.errors import error
from pocketpod.executors import placement, select
from pocketpod.executors.interface import CompileRequest, Executable
from pocketpod.tpu.flags import TpuFlags

# XLA calls Python functions for these while it compiles, and every host has its own.
_PER_HOST_OPS = frozenset(("CustomSPMDPartitioning", "InspectSharding"))


class Recorder(Protocol):
    """The record of a run. `pocketpod.report.recorder.Recorder` implements it."""

    @property
    def is_on(self) -> bool: ...
    def take_request(self, name: str) -> CompileEvent | None: ...
    def add(
        self,
        key: str,
        estimate: Estimate,
        device_ids: Sequence[int],
        pod: topology.Topology,
        request: CompileEvent | None,
    ) -> int: ...
    def expected_seconds(self, stats_index: int) -> float | None: ...
    def record_out_of_memory(self, message: str) -> None: ...
    def profile(self, trace: Trace) -> bytes: ...


class Watcher(Protocol):
    """What looks for a run's step. `pocketpod.report.step.watcher.StepWatcher` implements it."""

    def watches(
        self, stats_index: int, estimate: Estimate, ids: Sequence[int], request: CompileEvent | None
    ) -> bool: ...
    def note_call(self, stats_index: int, array_bytes: int, wait: Callable[[], None]) -> None: ...
    def note_refusal(self, needed_bytes: int) -> None: ...


class _Built(NamedTuple):
    """The parts of a compiled program that do not depend on which devices it is for."""

    estimate: Estimate
    executable: Executable | None
    costs: Mapping[str, float]


class Engine:
    """Takes programs through the pipeline to an executor. Each `pod` is a serialized topology."""

    def __init__(
        self,
        callbacks: CallbackTable,
        guard: ThreadGuard,
        recorder: Recorder,
        clock: Callable[[], _native.PodClock],
        watcher: Watcher | None,
    ) -> None:
        self._callbacks, self._thread_guard, self._recorder = callbacks, guard, recorder
        self._clock, self._watcher = clock, watcher
        self.dry_reads = DryReads()
        self.use(Settings(), TpuFlags())

    def use(
        self,
        settings: Settings,
        flags: TpuFlags | None,
        host: placement.Host | None = None,
        shared: SharedCompiles | None = None,
    ) -> None:
        """Sets how and where the programs run that are compiled from now on.

        `flags` are those of LIBTPU_INIT_ARGS, or None if no TPU's flag is to have an effect.
        """
        self._settings, self._tpu_flags, self._host, self._shared = settings, flags, host, shared
        self._cache = SingleDeviceCache[_Built]()

    def compile(self, code: bytes, options: bytes, pod: str) -> CompiledProgram:
        return self._compile(code, self._parse(code, options, pod), Compiled(), is_attached=True)

    def compile_only(self, code: bytes, options: bytes, pod: str) -> CompiledProgram:
        return self._compile(code, self._parse(code, options, pod), Compiled(), is_attached=False)

    def deserialize(self, serialized: bytes, options: bytes, pod: str) -> CompiledProgram:
        saved = serialization.load(serialized, topology.deserialize(pod).title)
        program = self._parse(saved.code, saved.options, pod, overridden_by=options)
        program = dataclasses.replace(program, poses_as_tpu=saved.poses_as_tpu, is_loaded=True)
        return self._compile(saved.code, program, saved.compiled, is_attached=True)

    def estimate(self, code: bytes, options: bytes, pod: str) -> Estimate:
        """Returns a program's estimate for `pocketpod.analyze`, and compiles no machine code."""
        program = pipeline.import_program(self._parse(code, options, pod))
        estimate = self._estimator(program, Compiled()).estimate()
        self._clock().note_compile()
        return estimate

    def profile(
        self,
        start_ns: int,
        executables: Sequence[tuple[CompiledProgram, Sequence[int]]],
        launches: Sequence[tuple[int, int, Sequence[int]]],
        dropped: int,
    ) -> bytes:
        """Returns a serialized XSpace with the estimated ops of a trace's launches."""
        parts = [*map(TracedExecutable._make, executables)], [*map(TracedLaunch._make, launches)]
        xspace = self._recorder.profile(Trace(start_ns, *parts, dropped))
        self._clock().note_compile()
        return xspace

    def call_site(self) -> str:
        self._thread_guard.check()
        return placement.call_site()

    def note_call(self, stats_index: int, array_bytes: int, wait: Callable[[], None]) -> None:
        assert self._watcher
        self._watcher.note_call(stats_index, array_bytes, wait)

    def allow_uncomputed_read(self, is_large: bool, is_transfer: bool) -> None:
        self.dry_reads.allow(self._settings, is_large=is_large, is_transfer=is_transfer)

    def explain_array_out_of_memory(
        self, figures: Sequence[int], element_type: str, dims: Sequence[int]
    ) -> str:
        info = out_of_memory.OutOfMemoryInfo(*figures)
        message = out_of_memory.explain_array(info, element_type, tuple(dims))
        return self._noted(message, info.needed_bytes)

    def explain_program_out_of_memory(
        self, figures: Sequence[int], program: CompiledProgram, arguments: Sequence[int]
    ) -> str:
        info = out_of_memory.OutOfMemoryInfo(*figures)
        message = out_of_memory.explain_program(info, program.estimate, arguments)
        return self._noted(message, info.needed_bytes)

    def _noted(self, message: str, needed_bytes: int) -> str:
        self._recorder.record_out_of_memory(message)
        if self._watcher:
            self._watcher.note_refusal(needed_bytes)
        return message

    def _parse(self, code: bytes, options: bytes, pod: str, overridden_by: bytes = b"") -> Program:
        module, described = xla.parse_module(code), topology.deserialize(pod)
        parsed = Options.parse(options, described, self._tpu_flags)
        parsed = parsed.overridden_by(overridden_by, self._tpu_flags)
        callbacks, poses = self._callbacks.take(module), self._settings.pose_as_tpu
        return Program(module, parsed, described, callbacks, poses_as_tpu=poses)

    def _compile(
        self, code: bytes, parsed: Program, saved: Compiled, *, is_attached: bool
    ) -> CompiledProgram:
        request = self._recorder.take_request(parsed.name)
        program = pipeline.import_program(parsed)
        attached = self._attach(code, program, saved) if is_attached else None
        built = attached or _finish(program, self._estimator(program, saved).estimate(), None)
        stats_index, ids = -1, program.options.device_ids
        if self._recorder.is_on:
            key = _report_key(code, program)
            stats_index = self._recorder.add(key, built.estimate, ids, program.pod, request)
        limit, needed = self._compile_limit(program), built.estimate.device_memory.total_bytes
        if limit and needed > limit:
            message = out_of_memory.explain_compile(program, built.estimate, limit)
            raise error("RESOURCE_EXHAUSTED", self._noted(message, needed))
        analyze = _analyzer(built.estimate, program, self._settings)
        is_paced = self._settings.real_time and built.executable
        pod_seconds = self._pod_seconds(stats_index, program.name, analyze) if is_paced else None
        self._clock().note_compile()
        return CompiledProgram(
            program.fingerprint(),
            program.options,
            *built,
            _serializer(code, program, built),
            stats_index,
            bool(
                self._watcher and self._watcher.watches(stats_index, built.estimate, ids, request)
            ),
            program.pod,
            analyze,
            pod_seconds,
            has_callbacks=bool(program.callbacks),
        )

    def _estimator(
        self, program: Program, saved: Compiled, memory: Footprint | None = None
    ) -> Estimator:
        return Estimator(program, self._settings.limit_on(program.pod), saved.view, memory)

    def _pod_seconds(
        self, stats_index: int, name: str, analyze: Callable[[], summary.Summary]
    ) -> float:
        if (known := self._recorder.expected_seconds(stats_index)) is not None:
            return known
        try:
            return analyze().expected_seconds
        except Exception as cause:  # A failed analysis must not stop the script.
            print(
                f"pocketpod: {name} takes no time, as its analysis failed: {cause!r}",
                file=sys.stderr,
            )
            return 0.0

    def _compile_limit(self, program: Program) -> int | None:
        """Returns the HBM above which a program is refused before any call, as on a TPU."""
        return self._settings.limit_on(program.pod) if program.poses_as_tpu else None

    def _attach(self, code: bytes, imported: Program, saved: Compiled) -> _Built | None:
        """Compiles a program to run it, or returns None if only other processes run it."""
        settings = self._settings
        program = pipeline.for_running(imported, is_dry=settings.is_dry)
        where = placement.place(program, self._host)
        if where is None:
            return None
        devices = program.options.device_count
        executor = select.choose(settings, devices, has_mesh_kernels=program.has_mesh_kernels)

        def build(saved: Compiled, memory: Footprint | None = None) -> _Built:
            estimator = self._estimator(imported, saved, memory)
            if (limit := self._compile_limit(program)) and estimator.exceeds(limit):
                return _finish(imported, estimator.estimate(), None)  # `_compile` refuses it.
            request = CompileRequest(program, imported, estimator, settings, saved)
            executable = where.compile(executor, request)
            if executable.optimized:
                estimator.offer(program, executable.optimized)
            return _finish(imported, estimator.estimate(), executable)

        def build_once_for_all_hosts() -> _Built:
            is_per_host = program.is_loaded or not _PER_HOST_OPS.isdisjoint(imported.op_names)
            if self._shared is None or is_per_host:
                return build(saved)
            own: list[_Built] = []

            def build_first() -> tuple[Compiled, Footprint]:
                own.append(built := build(saved))
                estimate = built.estimate
                memory = estimate.device_memory, estimate.host_memory, estimate.recomputed
                return _saved_output(built), Footprint(*memory)

            key = cache.key_of(code, program), settings, program.options.tpu_flags
            shared = self._shared.once(key, f"the compile of {program.name}", build_first)
            return own[0] if own else build(*shared)

        return self._cache.get(code, program, build_once_for_all_hosts)


def _report_key(code: bytes, program: Program) -> str:
    """The report lists a program once, for all single devices and all hosts that have it."""
    if program.options.device_count == 1:
        return hashlib.sha256(code).hexdigest()
    return placement.cross_host_fingerprint(program)


def _finish(program: Program, estimate: Estimate, executable: Executable | None) -> _Built:
    # XLA:CPU's costs would count the emulation of a kernel or of a ragged dot, or a dot's rounding.
    is_emulated = program.has_emulated_ops or program.has_ragged_dots
    may_round = program.poses_as_tpu and not CONTRACTIONS.isdisjoint(program.op_names)
    if executable and executable.costs is not None and not (is_emulated or may_round):
        return _Built(estimate, executable, executable.costs)
    costs = partitioning.costs(estimate.view, has_kernels=is_emulated)
    return _Built(estimate, executable, costs)


def _analyzer(
    estimate: Estimate, program: Program, settings: Settings
) -> Callable[[], summary.Summary]:
    """Returns a function that analyses the program, and does not keep its MLIR context alive."""
    ids, pod, limit = program.options.device_ids, program.pod, settings.limit_on(program.pod)
    return lambda: summary.analyze(AnalysisContext(estimate, ids, pod, limit, ""))


def _saved_output(built: _Built) -> Compiled:
    executable, view = built.executable, built.estimate.view
    return Compiled(
        executable.executor if executable else "",
        executable.machine_code() if executable else b"",
        b"" if executable and executable.optimized is view else view.serialized_proto(),
    )


def _serializer(code: bytes, program: Program, built: _Built) -> Callable[[], bytes]:
    """Returns a function that saves the program, and does not keep its MLIR context alive."""
    if not all(isinstance(each, AssertCallback) for each in program.callbacks):
        return functools.partial(serialization.refuse_callbacks, program.name)
    options, pod, poses = program.options, program.pod.title, program.poses_as_tpu

    def serialize() -> bytes:
        compiled = _saved_output(built)
        stored = serialization.Stored(code, options.serialized, options.device_ids, compiled, poses)
        return serialization.dump(stored, pod)

    return serialize
