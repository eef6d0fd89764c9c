"""How arrays leave the pod: as NumPy arrays, and by DLPack."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import dlpack

from pocketpod import _native, dtypes
from pocketpod.compat import dry, observation, xla
from pocketpod.compat.context import HookContext
from pocketpod.compat.registry import is_ours


def read(original: Callable[[Any], object], *args: object) -> object:
    """Lets a read be asynchronous. xla_plugin/python/python_engine.h says why not all may be."""
    return _native.call_allowing_async_read(original, *args)


def prefetch(context: HookContext, original: Callable[[Any], object], *args: object) -> object:
    return None if context.settings.is_dry else read(original, *args)


def value(context: HookContext, original: Callable[[Any], object], self: Any) -> object:
    """Returns an array's values as a NumPy array."""
    values = dry.value(context, original, self) if context.settings.is_dry else original(self)
    observation.note_read(context, self)
    return values


def to_dlpack(
    context: HookContext, original: Callable[..., object], x: Any, **kwargs: Any
) -> object:
    if _is_one_of_ours(x):
        x = _as_cpu_array(context.plugin, x, kwargs.get("device"))
        kwargs["src_device"] = None
    return original(x, **kwargs)


def dlpack_device(original: Callable[[Any], object], self: Any) -> object:
    return (dlpack.DLDeviceType.kDLCPU, 0) if _is_one_of_ours(self) else original(self)


def _is_one_of_ours(x: Any) -> bool:
    """Returns whether an array is on one device of the pod. JAX itself refuses a sharded one."""
    first, *others = x.sharding.device_set
    return not others and is_ours(first.client)


def _as_cpu_array(plugin: _native.Plugin, x: Any, device: Any) -> jax.Array:
    """Returns an array of the cpu backend that shares the memory of `x`, and keeps it valid."""
    order = x.format.layout.major_to_minor
    memory = plugin.borrow(x.unsafe_buffer_pointer(), dtypes.name(x.dtype), x.shape, order[::-1])
    stored = np.ndarray([x.shape[axis] for axis in order], x.dtype, memoryview(memory))
    if device is None or device.client.platform != "cpu":
        device = jax.local_devices(backend="cpu")[0]
    return xla.upload([stored.transpose(np.argsort(order))], (device,))
