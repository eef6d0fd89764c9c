"""Brings the plugin, the engine and JAX together, and parts them again at exit."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from pocketpod import _native
from pocketpod.compat import (
    colocated,
    compilation,
    coordination,
    distributed,
    downloads,
    dry,
    hooks,
    live_arrays,
    lowering,
    observation,
    posing,
    registry,
    topologies,
    uploads,
    xla,
)
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.thread_guard import ThreadGuard
from pocketpod.config import Settings
from pocketpod.engine import Engine, serialization
from pocketpod.hosts.membership import Membership
from pocketpod.report.recorder import Recorder

_GRACE_AFTER_CTRL_C_SECONDS = 1.0


class Active(NamedTuple):
    engine: Engine
    recorder: Recorder


def activate(settings: Callable[[], Settings], reload_settings: Callable[[], Settings]) -> Active:
    """Raises ImportError or AttributeError, and changes nothing, if JAX no longer fits a hook."""
    registry.check_version()

    def is_posing() -> bool:
        return settings().pose_as_tpu

    def dry_limit() -> int | None:
        return settings().dry_limit if settings().mode == "dry" else None

    callbacks = CallbackTable()
    membership = Membership(reload_settings)
    thread_guard = ThreadGuard()
    recorder = Recorder(settings, lambda: membership.job, lambda: plugin.journal())
    engine = Engine(callbacks, thread_guard, settings, lambda: membership.job, recorder)
    plugin = _native.install(engine, xla.collect_garbage, xla.dialect_versions())
    hooks.install(
        hooks.hide_our_frames,
        *colocated.hooks(plugin),
        *compilation.hooks(
            callbacks, serialization.device_ids, lambda: serialization.cache_salt(settings())
        ),
        *distributed.hooks(membership, plugin),
        *downloads.hooks(plugin),
        *dry.hooks(dry_limit, engine.dry_reads.allow, engine.dry_reads.moving),
        *live_arrays.hooks(),
        *lowering.hooks(is_posing),
        *observation.hooks(recorder),
        *posing.hooks(is_posing),
        *thread_guard.hooks(),
        *topologies.hooks(),
        *uploads.hooks(),
    )
    registry.load_library(_native.__file__)
    os.register_at_fork(after_in_child=plugin.forget_workers)
    # Other exit handlers may still use JAX, and most run after ours. Their arguments are dropped
    # only when all have run.
    atexit.register(lambda _: None, _ShutdownWhenDropped(plugin))
    atexit.register(recorder.finish)
    return Active(engine, recorder)


class _ShutdownWhenDropped:
    """Lets the launches in flight end, since they would crash an interpreter that is half gone."""

    def __init__(self, plugin: _native.Plugin) -> None:
        self._plugin = plugin
        self._pid = os.getpid()

    def __del__(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has the launches but not the threads that would end them.
        interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        deadline = time.monotonic() + _GRACE_AFTER_CTRL_C_SECONDS
        try:
            # JAX's exit handler does not get this far if a program with effects has failed.
            coordination.shutdown_if_shared()
            while not self._plugin.shutdown(50, interrupted):
                if interrupted and time.monotonic() > deadline:
                    _die_of_sigint()
        except KeyboardInterrupt:
            _die_of_sigint()


def _die_of_sigint() -> None:
    """Ends as Python does after Ctrl-C, without waiting for a program that cannot be stopped."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
