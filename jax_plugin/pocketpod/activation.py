"""Brings the plugin, the engine and JAX together."""

import os
from collections.abc import Callable
from typing import NamedTuple

from pocketpod import _native, exiting
from pocketpod.compat import (
    colocated,
    compilation,
    distributed,
    downloads,
    dry,
    effects,
    hooks,
    live_arrays,
    lowering,
    observation,
    posing,
    ragged_checks,
    registry,
    topologies,
    uploads,
    xla,
)
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.thread_guard import ThreadGuard
from pocketpod.compiler import serialization
from pocketpod.config import Settings
from pocketpod.engine import Engine
from pocketpod.hosts.membership import Membership
from pocketpod.report.recorder import Recorder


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
    recorder = Recorder(settings, lambda: membership.job, lambda: plugin.run_stats())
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
        *effects.hooks(),
        *live_arrays.hooks(),
        *lowering.hooks(is_posing),
        *observation.hooks(recorder),
        *posing.hooks(is_posing),
        *ragged_checks.hooks(),
        *thread_guard.hooks(),
        *topologies.hooks(),
        *uploads.hooks(),
    )
    registry.load_library(_native.__file__)
    os.register_at_fork(after_in_child=plugin.forget_workers)
    exiting.prepare(plugin, recorder, membership)
    return Active(engine, recorder)
