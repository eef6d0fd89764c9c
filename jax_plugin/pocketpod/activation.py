"""Brings the plugin, the engine and JAX together, and hands each part the settings."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from pocketpod import _native, config, exiting, forking, import_hooks, topology
from pocketpod.compat import coordination, forks, hooks, lowering, registry, xla
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.patching import Feature
from pocketpod.compat.thread_guard import ThreadGuard
from pocketpod.compiler import pipeline, serialization
from pocketpod.compiler.options import Options
from pocketpod.compiler.program import Program
from pocketpod.config import Settings
from pocketpod.engine import Engine
from pocketpod.executors import select
from pocketpod.hosts.membership import Membership
from pocketpod.hosts.ownership import ChipLock
from pocketpod.report.recorder import Recorder
from pocketpod.report.step import observations
from pocketpod.report.step.watcher import StepWatcher
from pocketpod.tpu import flags


class Activation:
    """pocketpod in this process. It is also the context that the hooks into JAX get.

    The settings are a frozen value. They are read anew for each client, and passed on by `use`.
    """

    def __init__(self) -> None:
        """Raises ImportError or AttributeError, and leaves JAX as it is, if JAX does not fit."""
        registry.check_version()
        self.overrides: Mapping[str, object] = {}
        """The arguments of `pocketpod.configure`, which win over the environment."""
        self.settings, self._has_read_settings = Settings(), False
        self.callbacks, self.thread_guard = CallbackTable(), ThreadGuard()
        self.membership, self._chips = Membership(), ChipLock()
        self._tpu_flags: flags.TpuFlags | None = None
        self._pod_owner: int | None = None
        """The process that has made the client of a posing pod. A forked one inherits this."""
        self.recorder = Recorder(lambda: self.plugin.run_stats(), self._clock)
        request = observations.Request.inherited()
        watcher = StepWatcher(request, self.recorder.program) if request else None
        self.engine = Engine(self.callbacks, self.thread_guard, self.recorder, self._clock, watcher)
        self.plugin = _native.install(self.engine, xla.collect_garbage, xla.dialect_versions())
        hooks.INSTALLER.enable(Feature.PLUGIN, self)
        lowering.register_platform(self)
        registry.load_library(_native.__file__)
        forking.after_fork(self._after_fork)
        exiting.prepare(self.plugin, self.recorder, self.membership)
        import_hooks.after_import(
            "jax.experimental.colocated_python.api", lambda _: self.enable(Feature.COLOCATED_PYTHON)
        )

    def configure(self, overrides: Mapping[str, object]) -> None:
        """Takes the settings from `overrides` and the environment, or raises SettingError."""
        settings = config.load(overrides)
        self.overrides, self._has_read_settings = overrides, True
        self.use(settings)

    def read_settings(self) -> Settings:
        """Returns the settings for a use that may come before any client or `configure`."""
        if not self._has_read_settings:
            self.configure(self.overrides)
        return self.settings

    def use(self, settings: Settings) -> None:
        """Passes the settings on, and turns the hooks that depend on them on or off."""
        self.settings = settings
        self.plugin.pose_as_tpu(settings.pose_as_tpu)
        if not settings.pose_as_tpu:
            flags.drop_from_xla_flags()
        job = self.membership.job
        shared = job.shared_compiles if job else None
        self.engine.use(settings, self._flags_in_use(), self.membership.host, shared)
        self.recorder.use(settings, job)
        for feature, is_on in (
            (Feature.POSING, settings.pose_as_tpu),
            (Feature.DRY_RUN, settings.is_dry),
            (Feature.AS_HOST, settings.as_host is not None),
            (Feature.REPORT, self.recorder.is_on),
        ):
            (self.enable if is_on else hooks.INSTALLER.disable)(feature)
        if settings.is_dry:
            from pocketpod.compat import dry_restores

            dry_restores.watch_imports(self)

    def prepare_backend(self) -> None:
        """Runs before JAX makes a client, by when the script may have set more variables."""
        forking.refuse_in_template()
        self.enable(Feature.POD)
        self.configure(self.overrides)
        if self.settings.pose_as_tpu:
            forks.check()
            self._chips.acquire()
            self._read_flags()
        self.membership.join(self.plugin, self.settings)
        self.use(self.settings)  # Now with the job and the flags.
        self._pod_owner = os.getpid() if self.settings.pose_as_tpu else None

    def prepare_topology(self) -> Settings:
        """Runs before JAX makes compile-only devices, which may come without any client."""
        if not self.read_settings().pose_as_tpu:
            flags.drop_from_xla_flags()
        elif self._tpu_flags is None or not registry.has_backends():
            self._read_flags()
            self.use(self.settings)
        return self.settings

    def enable(self, features: Feature) -> None:
        try:
            hooks.INSTALLER.enable(features, self)
        except (ImportError, AttributeError) as cause:
            raise registry.unsupported_jax(cause) from cause

    def rewrite_body(self, code: bytes) -> xla.Module:
        """Returns one device's body of a custom_partitioning, in a form that XLA:CPU runs."""
        pod = topology.describe(self.settings.topology, self.settings.slices)
        body = Program(xla.parse_module(code), Options(b"", 1, 1, b""), pod)
        return pipeline.for_body(body).module

    def cache_salt(self) -> str:
        # JAX's key has LIBTPU_INIT_ARGS as it is now, which may not be as it was read.
        return f"{select.cache_salt(self.settings)} {self._flags_in_use()}"

    def saved_device_ids(self, executable: bytes) -> Sequence[int]:
        return serialization.device_ids(executable)

    def saved_program(self, executable: bytes) -> tuple[bytes, bytes]:
        return serialization.code_and_options(executable)

    def allow_uncomputed_read(self, *, is_large: bool) -> None:
        self.engine.allow_uncomputed_read(is_large, is_transfer=False)

    def moving_uncomputed(self) -> AbstractContextManager[None]:
        return self.engine.dry_reads.moving()

    def _clock(self) -> _native.PodClock:
        return self.plugin.clock()

    def _read_flags(self) -> None:
        if not registry.has_backends():  # After that, XLA has read its variable for good.
            flags.refuse_in_xla_flags()
        self._tpu_flags = flags.TpuFlags.from_init_args()

    def _flags_in_use(self) -> flags.TpuFlags | None:
        return (self._tpu_flags or flags.TpuFlags()) if self.settings.pose_as_tpu else None

    def _after_fork(self) -> None:
        self.plugin.forget_workers()
        store = coordination.current()
        is_from_host = self.settings.pose_as_tpu and store and store.count > 1
        if self._pod_owner or (is_from_host and registry.is_selected()):
            self.enable(Feature.FORKED)
            forks.disown(self._pod_owner or os.getppid())
