"""Keeps JAX from filling this machine with zeros in dry mode, or from taking them for values."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import array, core, dispatch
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
    allow_read: Callable[[bool, bool], None],
    moving: Callable[[], contextlib.AbstractContextManager[None]],
) -> list[Hook]:
    """`limit` gives the size of the largest array that is computed, or None outside dry mode."""
    usual_constant = mlir._constant_handlers[array.ArrayImpl]

    def marks(x: Any) -> list[bool | None]:
        """Returns for each shard whether it is of a large array, or None if it has values."""
        if limit() is None or x.size == 0:
            return []
        buffers = _native.describe_buffers(x.block_until_ready().is_ready).values()
        return [mark for *_, mark in buffers]

    def is_uncomputed(x: Any) -> bool:
        return bool(each := marks(x)) and None not in each

    def value(original: Callable[[Any], object], self: Any) -> Any:
        each = marks(self)
        if all(mark is None for mark in each):
            return original(self)
        is_large = any(each) or self.nbytes > _native.MAX_SMALL_BYTES
        allow_read(is_large, False)
        return original(self) if None in each else _uncomputed(self.shape, self.dtype, is_large)

    def rows(original: Callable[[Any], object], self: Any) -> object:
        # JAX would read a sharded array to iterate over it, and upload each row.
        if self.sharding.is_fully_replicated or not is_uncomputed(self):
            return original(self)
        row = _uncomputed(self.shape[1:], self.dtype, False)
        return (jax.device_put(row) for _ in range(len(self)))

    def check_special(original: Callable[..., None], name: str, dtype: Any, buf: Any) -> None:
        # This is the check of jax_debug_nans, which reads every result.
        if not (isinstance(buf, array.ArrayImpl) and is_uncomputed(buf)):
            original(name, dtype, buf)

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

    def as_part_of_large(x: Any, is_to_pod: bool) -> Any:
        """JAX cuts an array into shards with a program, whose results count as small."""
        is_small = isinstance(x, array.ArrayImpl) and x.nbytes <= _native.MAX_SMALL_BYTES
        if not (is_small and is_uncomputed(x)):
            return x
        if not is_to_pod:
            allow_read(True, False)
        return _uncomputed(x.shape, x.dtype, True)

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
        if (most := limit()) is not None and xs:
            size = math.prod(aval.shape) * aval.dtype.itemsize
            is_large, is_to_pod = size > _native.MAX_SMALL_BYTES, is_ours(devices[0].client)
            if is_to_pod and size > most and isinstance(xs[0], np.ndarray):
                xs = [_uncomputed(xs[0].shape, aval.dtype, is_large)] * len(xs)
            elif is_large:
                xs = [as_part_of_large(x, is_to_pod) for x in xs]
        return original(aval, sharding, xs, devices, *rest, **kwargs)

    # Not every JAX has all of these.
    prefetchers = [(array.ArrayImpl, "copy_to_host_async"), (_jax, "batched_copy_to_host_async")]
    iterators = [name for name in ("__iter__", "__reversed__") if name in vars(array.ArrayImpl)]
    return [
        wrap_property(array.ArrayImpl, "_value", value),
        lambda: mlir.register_constant_handler(array.ArrayImpl, constant),
        wrap(array, "shard_sharded_device_array_slow_path", reshard_by_host),
        wrap(pxla, "batched_device_put", batched_device_put),
        wrap(dispatch, "_check_special", check_special),
        *(wrap(array.ArrayImpl, name, rows) for name in iterators),
        *(wrap(owner, name, prefetch) for owner, name in prefetchers if hasattr(owner, name)),
    ]


def _uncomputed(shape: tuple[int, ...], dtype: Any, is_large: bool) -> Any:
    """Read-only zeros that take no memory, and are uncomputed again if they are uploaded."""
    element = memoryview(_native.uncomputed_element(is_large))
    return np.ndarray(shape, dtype, element, 0, [0] * len(shape))
