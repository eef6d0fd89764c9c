"""Keeps JAX from filling this machine with zeros in dry mode, or from taking them for values."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import array, core
from jax._src.interpreters import mlir, pxla
from jax._src.lib import _jax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

from pocketpod import _native
from pocketpod.compat.hooks import Hook, wrap, wrap_property
from pocketpod.compat.registry import is_ours

UNCOMPUTED_CONSTANT = "pocketpod.uncomputed"
"""A custom call in place of such an array that a function closes over."""


def hooks(
    limit: Callable[[], int | None],
    allow_read: Callable[[], None],
    moving: Callable[[], contextlib.AbstractContextManager[None]],
) -> list[Hook]:
    """`limit` gives the size of the largest array that is computed, or None outside dry mode."""
    usual_constant = mlir._constant_handlers[array.ArrayImpl]

    def is_uncomputed(x: Any) -> bool:
        if limit() is None or x.size == 0:
            return False
        buffers = _native.describe_buffers(x.block_until_ready().is_ready).values()
        return bool(buffers) and all(uncomputed for *_, uncomputed in buffers)

    def value(original: Callable[[Any], object], self: Any) -> Any:
        if not is_uncomputed(self):
            return original(self)
        allow_read()
        return _uncomputed(self.shape, self.dtype)

    def constant(val: Any, aval: Any) -> Any:
        if not is_uncomputed(val):
            return usual_constant(val, aval)
        type_ = ir.RankedTensorType.get(val.shape, mlir.dtype_to_ir_type(val.dtype))
        return hlo.CustomCallOp([type_], [], UNCOMPUTED_CONSTANT).result

    def reshard_by_host(
        original: Callable[..., object], x: object, devices: Sequence[Any], *rest: object
    ) -> object:
        # Another backend would take the zeros for values.
        with moving() if devices and is_ours(devices[0].client) else contextlib.nullcontext():
            return original(x, devices, *rest)

    def prefetch(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if limit() is None else None

    def batched_device_put(
        original: Callable[..., object],
        aval: core.ShapedArray,
        sharding: object,
        xs: Sequence[Any],
        devices: Sequence[Any],
        *rest: object,
        **kwargs: object,
    ) -> object:
        # The plugin sees only the pieces, which may be small.
        most = limit()
        is_big = most is not None and math.prod(aval.shape) * aval.dtype.itemsize > most
        if is_big and xs and isinstance(xs[0], np.ndarray) and is_ours(devices[0].client):
            xs = [_uncomputed(xs[0].shape, aval.dtype)] * len(xs)
        return original(aval, sharding, xs, devices, *rest, **kwargs)

    prefetchers = [(array.ArrayImpl, "copy_to_host_async"), (_jax, "batched_copy_to_host_async")]
    return [
        wrap_property(array.ArrayImpl, "_value", value),
        lambda: mlir.register_constant_handler(array.ArrayImpl, constant),
        wrap(array, "shard_sharded_device_array_slow_path", reshard_by_host),
        wrap(pxla, "batched_device_put", batched_device_put),
        *(wrap(owner, name, prefetch) for owner, name in prefetchers if hasattr(owner, name)),
    ]


def _uncomputed(shape: tuple[int, ...], dtype: Any) -> Any:
    """Read-only zeros that take no memory, and are uncomputed again if they are uploaded."""
    return np.ndarray(shape, dtype, memoryview(_native.UNCOMPUTED_ELEMENT), 0, [0] * len(shape))
