"""How arrays leave the pod: as NumPy arrays, and by DLPack."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import array, dlpack
from jax._src.lib import _jax

from pocketpod import _native, dtypes
from pocketpod.compat import xla
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.compat.registry import is_ours


def hooks(plugin: _native.Plugin) -> list[Hook]:
    def to_dlpack(original: Callable[..., object], x: Any, **kwargs: Any) -> object:
        if _is_one_of_ours(x):
            x = _as_cpu_array(plugin, x, kwargs.get("device"))
            kwargs["src_device"] = None
        return original(x, **kwargs)

    def dlpack_device(original: Callable[[Any], object], self: Any) -> object:
        return (dlpack.DLDeviceType.kDLCPU, 0) if _is_one_of_ours(self) else original(self)

    def read(original: Callable[[Any], object], *args: object) -> object:
        return _native.call_allowing_async_read(original, *args)

    # Only these reads are asynchronous and can be interrupted; xla_plugin/python/python_engine.h
    # says why. Not every JAX has all of them.
    readers = [
        (array.ArrayImpl, "_copy_single_device_array_to_host_async"),
        (array.ArrayImpl, "_single_device_array_to_np_array_did_copy"),
        (array.ArrayImpl, "_to_np_array_did_copy"),
        (_jax, "batched_copy_to_host_async"),
    ]
    return [
        *(wrap(owner, name, read) for owner, name in readers if hasattr(owner, name)),
        # jaxlib refuses to export from a platform that it does not know.
        wrap(dlpack, "_to_dlpack", to_dlpack),
        wrap(array.ArrayImpl, "__dlpack_device__", dlpack_device),
    ]


def _is_one_of_ours(x: Any) -> bool:
    """JAX's own refusal covers sharded arrays."""
    first, *others = x.sharding.device_set
    return not others and is_ours(first.client)


def _as_cpu_array(plugin: _native.Plugin, x: Any, device: Any) -> jax.Array:
    """An array of the cpu backend in the same memory, which it keeps from being freed or reused."""
    order = x.format.layout.major_to_minor
    memory = plugin.borrow(x.unsafe_buffer_pointer(), dtypes.name(x.dtype), x.shape, order[::-1])
    stored = np.ndarray([x.shape[axis] for axis in order], x.dtype, memoryview(memory))
    if device is None or device.client.platform != "cpu":
        device = jax.local_devices(backend="cpu")[0]
    return xla.upload([stored.transpose(np.argsort(order))], (device,))
