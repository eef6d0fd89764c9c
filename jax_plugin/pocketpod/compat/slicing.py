"""Cuts an array on one device into the shards of a sharding, without a program or a copy.

JAX does that with a program of slices, for each of which XLA:CPU generates a kernel. That takes 4
seconds for 256.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax._src.lib import guard_lib

from pocketpod import _native
from pocketpod.compat import arrays, forks, tiles
from pocketpod.compat.registry import is_ours

# JAX's program compiles quickly for fewer shards, and then shows in reports as it does on a pod.
_MIN_SHARDS = 16


def shard_device_array(
    original: Callable[..., object], x: Any, devices: Sequence[Any], indices: Any, sharding: Any
) -> object:
    """Returns the same array as JAX does, and needs the same room on the source's device."""
    plan = _can_split(x, devices, sharding) and tiles.plan(sharding, x.shape, x.dtype)
    if plan:
        forks.check()
        slices = _count_slices(original, sharding, x.shape)
        aval = core.shaped_abstractify(x)
        arguments = arrays.put_arguments(aval, sharding, devices, plan.at_markers, committed=True)
        with jax.transfer_guard_host_to_device("allow"):
            put = functools.partial(arrays.put, *arguments)
            if (split := _native.split_array(x.is_ready, slices, plan, put)) is not None:
                return split
    # A pod runs JAX's program, so that one also words the error if there is no room.
    return original(x, devices, indices, sharding)


def _can_split(x: Any, devices: Sequence[Any], sharding: Any) -> bool:
    if len(devices) < _MIN_SHARDS or sharding.is_fully_replicated or _is_guarded():
        return False
    client = x.sharding._device_assignment[0].client
    return is_ours(client) and devices[0].client is client and x.sharding.memory_kind == "device"


def _is_guarded() -> bool:
    """Returns whether JAX would log or refuse a copy between devices at this point."""
    level = config.transfer_guard_device_to_device.value
    is_exempt = guard_lib.thread_local_state().explicit_device_put and level in ("log", "disallow")
    return level not in (None, "allow") and not is_exempt


class _Probe:
    """Stands in for an array, and stops JAX once that has said which slices it wants."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.ndim, self.slices = shape, len(shape), 0

    def _multi_slice(self, starts: Sequence[object], *_: object) -> None:
        self.slices = len(starts)
        raise InterruptedError


@tiles.cache
def _count_slices(original: Callable[..., object], sharding: Any, shape: tuple[int, ...]) -> int:
    """Returns how many slices JAX would cut. Only its later versions cut one for all replicas."""
    probe, indices = _Probe(shape), sharding.addressable_devices_indices_map(shape)
    with contextlib.suppress(InterruptedError):
        original(probe, [*indices], indices.values(), sharding)
    return probe.slices
