"""Has Orbax and JAX's array_serialization skip the reads of arrays that a dry run leaves out.

The hooks are below all of the libraries' checks, so a restore fails where and as a real one does.
They decide by global sizes, which are the same on all hosts.
"""

import asyncio
import contextvars
import functools
import inspect
import math
import sys
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from pocketpod import import_hooks
from pocketpod.compat import arrays, dry, dry_safetensors, hooks
from pocketpod.compat.context import HookContext
from pocketpod.compat.patching import Feature
from pocketpod.compat.registry import is_ours

Coroutine = Callable[..., Awaitable[Any]]

_SAFETENSORS_LAYOUT = "orbax.checkpoint.experimental.v1._src.layout.safetensors_layout"
_LIBRARIES = {
    "orbax.checkpoint": Feature.ORBAX,
    _SAFETENSORS_LAYOUT: Feature.ORBAX_SAFETENSORS,
    "jax.experimental.array_serialization.tensorstore_impl": Feature.ARRAY_SERIALIZATION,
    "safetensors": Feature.SAFETENSORS,
}

# Each asyncio task has its own value of these, and passes it on to the tasks that it starts.
_limit = contextvars.ContextVar[int | None]("limit", default=None)
"""The size of the largest array that the restore in progress reads."""
_left_out = contextvars.ContextVar[int | None]("left_out", default=None)
"""The number of elements of the array whose shard is being restored, if it is left out."""


@functools.cache
def watch_imports(context: HookContext) -> None:
    """Hooks each library that loads checkpoints, once the script has imported it."""

    def enable(feature: Feature, module: Any) -> None:
        try:
            hooks.INSTALLER.enable(feature, context)
        except (ImportError, AttributeError) as cause:
            warnings.warn(
                f"pocketpod does not know this version of {module.__name__} ({cause}), so a dry "
                "run reads the checkpoints that it loads in full.",
                stacklevel=2,
            )

    for package, feature in _LIBRARIES.items():
        import_hooks.after_import(package, functools.partial(enable, feature))


async def restore_arrays(
    context: HookContext,
    original: Coroutine,
    infos: Sequence[Any],
    args: Sequence[Any],
    shardings: object,
    metadata_key: str | None,
    *rest: object,
    **kwargs: object,
) -> object:
    pairs = zip(infos, args, strict=True) if context.settings.is_dry else ()
    sizes = await asyncio.gather(*(_size_to_read(*pair, metadata_key) for pair in pairs))
    _limit.set(dry.load_limit(sizes, context.settings.dry_limit))
    return await original(infos, args, shardings, metadata_key, *rest, **kwargs)


async def _size_to_read(info: Any, arg: Any, metadata_key: str | None) -> int:
    import tensorstore as ts
    from orbax.checkpoint._src.serialization import tensorstore_utils

    try:
        spec = tensorstore_utils.build_array_read_spec(
            info, use_ocdbt=info.is_ocdbt_checkpoint, metadata_key=metadata_key
        )
        stored = await ts.open(spec.json, open=True, context=info.ts_context)
    except ValueError:
        return 0  # The restore itself says what is wrong with this array.
    shape = getattr(arg, "global_shape", None) or stored.shape
    return _size(shape, stored, arg.dtype)


async def restore_shard(
    context: HookContext,
    original: Coroutine,
    devices: Sequence[Any],
    index: object,
    t: Any,
    **kwargs: Any,
) -> object:
    shape = kwargs["global_shape"]
    is_left_out = _is_left_out(context, _size(shape, t, kwargs["dtype"]), devices[0])
    _left_out.set(math.prod(shape) if is_left_out else None)
    return await original(devices, index, t, **kwargs)


async def read_shard(original: Coroutine, t: Any, **kwargs: Any) -> object:
    if (count := _left_out.get()) is None:
        return await original(t, **kwargs)
    await _check_chunks(t[kwargs["restricted_domain"]])
    dtype = t.dtype.numpy_dtype if kwargs["dtype"] is None else kwargs["dtype"]
    return dry.left_out(kwargs["new_shard_shape"], jax.dtypes.canonicalize_dtype(dtype), count)


async def _check_chunks(store: Any) -> None:
    """Raises what a read would if a chunk is missing. It lists the chunks, and reads none."""

    def statistics(part: Any) -> Any:
        return part.storage_statistics(query_not_stored=True, query_fully_stored=True)

    while not (found := await statistics(store)).fully_stored:
        if found.not_stored or store.size == 1:
            await store[store.origin].read()  # The store's settings may allow a missing chunk.
            return
        axis = int(np.argmax(store.shape))
        middle, before = store.origin[axis] + store.shape[axis] // 2, [slice(None)] * axis
        first, second = store[*before, :middle], store[*before, middle:]
        store = second if (await statistics(first)).fully_stored else first


async def load_tensors(
    context: HookContext,
    original: Coroutine,
    self: object,
    file_index: Mapping[str, Any],
    abstract_state: Mapping[str, Any] | None,
) -> object:
    wanted = abstract_state or {}
    sizes = (_tensor_size(file_index[name], wanted[name]) for name in wanted if name in file_index)
    _limit.set(dry.load_limit(sizes, context.settings.dry_limit))
    return await original(self, file_index, abstract_state)


def plan_tensor(
    context: HookContext, original: Callable[..., object], entry: Any, abstract_leaf: Any
) -> object:
    """Returns the reads that a tensor takes, and a function that makes it after them."""
    shape, dtype = tuple(abstract_leaf.shape), abstract_leaf.dtype
    sharding = getattr(abstract_leaf, "sharding", None)
    sharding = sharding or sys.modules[_SAFETENSORS_LAYOUT]._replicated_sharding()
    size, device = _tensor_size(entry, abstract_leaf), sharding._device_assignment[0]
    if shape != tuple(entry.info["shape"]) or not _is_left_out(context, size, device):
        return original(entry, abstract_leaf)
    shard = dry.left_out(sharding.shard_shape(shape), dtype, math.prod(shape))
    return [], lambda: jax.make_array_from_callback(shape, sharding, lambda _: shard, dtype)


def _tensor_size(entry: Any, leaf: Any) -> int:
    stored = dry_safetensors.stored_size(entry.info)
    return max(stored, math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize)


async def restore_with_jax(
    context: HookContext,
    original: Coroutine,
    global_shape: Sequence[int],
    dtype: Any,
    inp_sharding: Any,
    data_callback: Coroutine,
) -> object:
    known = inspect.getclosurevars(data_callback).nonlocals
    size = _size(global_shape, known["t"], dtype)

    async def put_shard(_index: object, device: Any) -> object:
        shard = dry.left_out(known["new_shard_shape"], dtype, math.prod(global_shape))
        return jax.device_put(shard, Format(known["layout"], arrays.only(device)))

    is_left_out = _is_left_out(context, size, inp_sharding._device_assignment[0])
    get_shard = put_shard if is_left_out else data_callback
    return await original(global_shape, dtype, inp_sharding, get_shard)


def _size(shape: Sequence[int], store: Any, dtype: Any) -> int:
    """Returns an array's size in the store's dtype or in `dtype`, whichever is larger."""
    stored = (store if store.base is None else store.base).dtype.numpy_dtype  # Under any cast.
    wanted: Any = jax.dtypes.canonicalize_dtype(
        stored if dtype is None else dtype, allow_extended_dtype=True
    )
    return math.prod(shape) * int(max(stored.itemsize, wanted.itemsize))


def _is_left_out(context: HookContext, size: int, device: Any) -> bool:
    limit = _limit.get() or context.settings.dry_limit
    return context.settings.is_dry and size > limit and is_ours(device.client)
