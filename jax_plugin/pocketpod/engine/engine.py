"""What the C++ plugin calls. See xla_plugin/runtime/engine.h for its side of each method."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Protocol

from pocketpod.compat import emulation
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.thread_guard import ThreadGuard
from pocketpod.compiler import partitioning, serialization
from pocketpod.compiler.description import Description
from pocketpod.compiler.program import Pod, Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.config import Settings
from pocketpod.engine.cache import RecentPrograms
from pocketpod.engine.out_of_memory import OutOfMemoryInfo, explain
from pocketpod.errors import error
from pocketpod.executors import placement, spmd
from pocketpod.executors.devices import Devices
from pocketpod.executors.dry.reads import DryReads
from pocketpod.executors.runner import Executor, Prepared

FOLD_ABOVE_DEVICES = 16
"""Under `auto`, programs on more are folded. Up to here, running the partitioned code is cheap."""


@dataclasses.dataclass(frozen=True)
class CompiledProgram:
    description: Description
    executor: Executor | None
    """None if none of the devices is this process's, as in a pod that is not attached."""
    serialize: Callable[[], bytes]


class Recorder(Protocol):
    @property
    def is_on(self) -> bool: ...
    def add(self, key: str, described: Description, serialized_pod: str) -> int: ...
    def note_out_of_memory(self, message: str) -> None: ...


class Engine:
    pod = Pod
    out_of_memory = OutOfMemoryInfo
    """How the plugin builds arguments of these types."""

    def __init__(
        self,
        callbacks: CallbackTable,
        thread_guard: ThreadGuard,
        settings: Callable[[], Settings],
        job: Callable[[], placement.Job | None],
        recorder: Recorder,
    ) -> None:
        self._recorder = recorder
        self._thread_guard = thread_guard
        self._job = job
        self._callbacks = callbacks
        self._settings = settings
        self._devices = Devices()
        self._recent = RecentPrograms()
        self.dry_reads = DryReads(settings)

    def compile(self, code: bytes, options: bytes, pod: Pod) -> CompiledProgram:
        source = Program.parse(code, options, pod, self._callbacks)
        return self._recorded(self._attach(source, pod, Compiled()), source, pod)

    def compile_only(self, code: bytes, options: bytes, pod: Pod) -> CompiledProgram:
        source = Program.parse(code, options, pod, self._callbacks)
        return self._recorded(self._detached(source, pod), source, pod)

    def deserialize(self, serialized: bytes, options: bytes, pod: Pod) -> CompiledProgram:
        stored = serialization.load(serialized, pod.name)
        source = Program.parse(stored.code, stored.options, pod, self._callbacks).moved_by(options)
        return self._recorded(self._attach(source, pod, stored.compiled), source, pod)

    def call_site(self) -> str:
        self._thread_guard.check()
        return placement.call_site()

    def explain(self, info: OutOfMemoryInfo, program: CompiledProgram | None) -> str:
        message = explain(info, program.description if program else None)
        self._recorder.note_out_of_memory(message)
        return message

    def describe(self, code: bytes, options: bytes) -> Description:
        """For `pocketpod.analyze`. `options` name the devices."""
        return self._describe(Program.parse(code, options, Pod("", [0]), self._callbacks))

    def _recorded(self, program: CompiledProgram, source: Program, pod: Pod) -> CompiledProgram:
        if not self._recorder.is_on:
            return program
        described = program.description
        # The report lists a program once, for all single devices and all hosts that have it.
        if source.device_count == 1:
            key = hashlib.sha256(source.code).hexdigest()
        elif self._job():
            key = described.cross_host_fingerprint or placement.cross_host_fingerprint(source)
        else:
            key = described.fingerprint
        entry = self._recorder.add(key, described, pod.serialized)
        described = dataclasses.replace(described, stats_index=entry)
        return dataclasses.replace(program, description=described)

    def _describe(self, source: Program) -> Description:
        (device,) = self._devices.first(1)
        return partitioning.describe(source, partitioning.view(source, device), device)

    def _detached(self, source: Program, pod: Pod) -> CompiledProgram:
        return CompiledProgram(self._describe(source), None, _serializer(source, pod, Compiled))

    def _attach(self, source: Program, pod: Pod, stored: Compiled) -> CompiledProgram:
        job = self._job()
        if self._settings().mode != "dry" and (
            why := emulation.refusal_in(source.module, source.op_names)
        ):
            raise error("UNIMPLEMENTED", f"{source.name} cannot run. {why}")
        hosts = job.hosts_of(source.device_ids) if job else set()
        if job is None or hosts <= {job.index}:
            settings = self._settings()
            program = self._recent.get(source, settings, lambda: self._prepare(source, stored))
        elif job.index in hosts:
            program = placement.prepare(source, self._devices, job, stored.by("spmd"))
        else:
            return self._detached(source, pod)
        serialize = _serializer(source, pod, program.compiled)
        return CompiledProgram(program.description, program.executor, serialize)

    def _prepare(self, source: Program, stored: Compiled) -> Prepared:
        mode, count = self._settings().mode, source.device_count
        if mode == "dry":
            from pocketpod.executors import dry

            return dry.prepare(source, self._devices, self._settings().dry_limit)
        obstacle = None
        if mode != "spmd" and count > (1 if mode == "fold" else FOLD_ABOVE_DEVICES):
            from pocketpod.executors import fold  # Most processes never need it.

            try:
                return fold.prepare(source, self._devices, stored.by("fold"))
            except fold.Unfoldable as cause:
                obstacle = str(cause)
        if count > spmd.MAX_DEVICES or (obstacle and mode == "fold"):
            raise _refusal(source, obstacle)
        return spmd.prepare(source, self._devices, stored.by("spmd"))


def _refusal(source: Program, obstacle: str | None) -> Exception:
    name, count, limit = source.name, source.device_count, spmd.MAX_DEVICES
    if obstacle is None:
        return error(
            "RESOURCE_EXHAUSTED",
            f"{name} spans {count} devices, and the mode spmd runs a program on at most {limit}. "
            "Use the mode auto or fold, or a smaller mesh.",
        )
    advice = (
        "The modes auto and spmd run it unfolded."
        if count <= limit
        else f"It spans {count} devices, and an unfolded program runs on at most {limit}. "
        "Use a smaller mesh, with the mode auto."
    )
    return error("UNIMPLEMENTED", f"{name} cannot be folded because of {obstacle}. {advice}")


def _serializer(source: Program, pod: Pod, compiled: Callable[[], Compiled]) -> Callable[[], bytes]:
    """Keeps only the source's bytes: its parsed module holds on to an MLIR context."""
    if source.user_callbacks:
        return functools.partial(serialization.refuse_callbacks, source.name)
    stored = functools.partial(serialization.Stored, source.code, source.options, source.device_ids)
    return lambda: serialization.dump(stored(compiled()), pod.name)
