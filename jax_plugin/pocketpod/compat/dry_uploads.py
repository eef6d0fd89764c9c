"""Keeps JAX from reading a NumPy array on its way to the pod, if a dry run leaves it out.

The plugin reads no such upload. But JAX would first convert the array's dtype, or upload small
shards of it one by one. So each hook here knows where an array goes, and if that is the pod, hands
JAX an uncomputed one in its place.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, literals
from jax._src.interpreters import pxla
from jax._src.mesh import get_concrete_mesh
from jax.experimental.layout import Format

from pocketpod.compat import arrays, dry, uploads
from pocketpod.compat.context import HookContext
from pocketpod.compat.file_mappings import FileMapping
from pocketpod.compat.registry import is_ours
from pocketpod.compat.xla import Device


def device_put(
    context: HookContext, original: Callable[..., object], x: Any, **kwargs: Any
) -> object:
    return original(_for_upload(context, x, kwargs["device"]), **kwargs)


def shard_args(
    context: HookContext,
    original: Callable[..., object],
    shardings: Sequence[Any],
    layouts: object,
    copy_semantics: object,
    args: Sequence[Any],
    canonicalize: bool = True,
) -> object:
    if canonicalize:
        args = [_for_upload(context, x, s) for x, s in zip(args, shardings, strict=True)]
    return original(shardings, layouts, copy_semantics, args, canonicalize)


def fast_path(
    context: HookContext,
    original: Callable[..., object],
    executable: object,
    out_tree: object,
    args_flat: Sequence[Any],
    *rest: object,
) -> object:
    if any(_for_upload(context, x, None) is not x for x in args_flat):
        return None
    return original(executable, out_tree, args_flat, *rest)


def array(context: HookContext, original: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
    call = dict(zip(("object", "dtype"), args, strict=False)) | kwargs
    x = call.get("object")
    # While JAX traces, the array becomes a constant of a program that may be for any backend.
    if not (_may_be_left_out(x) and core.trace_state_clean()):
        return original(*args, **kwargs)
    dtype = call.get("dtype")
    if dtype is not None:
        dtype = call["dtype"] = dtypes.check_and_canonicalize_user_dtype(dtype, "array")
    call["object"] = _for_upload(context, x, call.get("device") or call.get("out_sharding"), dtype)
    return original(call.pop("object"), call.pop("dtype", None), *args[2:], **call)


def from_callback(
    context: HookContext,
    original: Callable[..., object],
    shape: Sequence[int],
    sharding: object,
    data_callback: Callable[[Any], object],
    *rest: object,
    **kwargs: object,
) -> object:
    def get_shard(index: object) -> object:
        return _for_upload(context, data_callback(index), sharding, whole=shape)

    return original(shape, sharding, get_shard, *rest, **kwargs)


def _for_upload(
    context: HookContext,
    x: Any,
    destination: object,
    dtype: Any = None,
    whole: Sequence[int] | None = None,
) -> Any:
    """Returns `x`, or an uncomputed array in its place that needs no conversion.

    `dtype` is the one that `x` is to get. If `x` is a shard, `whole` is its array's shape.
    """
    if not _may_be_left_out(x):
        return x
    is_typed = isinstance(x, literals.TypedNdArray)
    if dtype is None:
        dtype = x.dtype if is_typed else dtypes.canonicalize_dtype(x.dtype)
    memory, count = _memory_of(x), x.size if whole is None else math.prod(whole)
    limit = memory.limit if isinstance(memory, FileMapping) else context.settings.dry_limit
    is_mapped = isinstance(memory, FileMapping | mmap.mmap)
    size = count * max(dtype.itemsize, x.itemsize if is_mapped else 0)
    if size <= limit or not _is_numeric(dtype) or not _is_on_pod(destination):
        return x
    zeros = dry.left_out(x.shape, dtype, count)
    if is_typed:
        return literals.TypedNdArray(zeros, core.ShapedArray(x.shape, dtype, x.aval.weak_type))
    return zeros


def _may_be_left_out(x: object) -> bool:
    """Returns whether `x` is a NumPy array that JAX takes. It must still refuse the others."""
    return isinstance(x, np.ndarray) and _is_numeric(x.dtype) and not np.ma.isMaskedArray(x)


def _is_numeric(dtype: Any) -> bool:
    return bool(dtype in dtypes._jax_dtype_set and dtype.kind not in "OT" and dtype.itemsize)


def _memory_of(x: np.ndarray[Any, Any]) -> object:
    base = uploads.owner(x).base
    return base.obj if isinstance(base, memoryview) else base


def _is_on_pod(destination: Any) -> bool:
    """Returns whether a device, a sharding, a format or JAX's default for None is of the pod."""
    place: Any = destination.sharding if isinstance(destination, Format) else destination
    if type(place) is Device:
        place = arrays.only(place)
    if isinstance(place, jax.sharding.Sharding) and place._is_concrete:
        first: Any = place._device_assignment[0]
        return is_ours(first.client)
    # Some functions default to the current mesh, and others to the default device.
    mesh = get_concrete_mesh()
    defaults = [pxla.get_default_device(), *([] if mesh.empty else mesh.devices.flat[:1])]
    return all(is_ours(device.client) for device in defaults)
