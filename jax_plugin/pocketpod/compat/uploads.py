"""Tells the plugin which uploads belong together, and notes those of the cpu backend."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pocketpod import _native
from pocketpod.compat import forks, tiles, topologies
from pocketpod.compat.context import HookContext
from pocketpod.compat.registry import is_ours

_LEADING = ("aval", "sharding", "xs", "devices")
# For a smaller shard, comparing each replica with the first costs less than announcing a batch.
_MIN_BATCH_BYTES = 1 << 14
# Programs on this many devices are folded, and would need separate shards copied into one array.
_MIN_TILED_DEVICES = 17
# The cpu backend keeps each of these arrays alive for as long as it shares its memory.
_borrowed_by_cpu = weakref.WeakValueDictionary[int, np.ndarray[Any, Any]]()


def batched_device_put(
    context: HookContext, original: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    call = dict(zip(_LEADING, args, strict=False)) | kwargs
    forks.check(device.client for device in call["devices"])
    topologies.refuse_array_on(call["devices"][0] if call["devices"] else call["sharding"])
    if not call["xs"] or not isinstance(call["xs"][0], np.ndarray):
        return original(*args, **kwargs)
    is_to_pod = is_ours(call["devices"][0].client)
    if is_to_pod and (plan := _plan_as_tiles(context, call)):
        named = call | {"xs": plan.at_markers}
        positional = *map(named.pop, _LEADING), *args[len(_LEADING) :]
        put = functools.partial(original, *positional, **named)
        if (array := context.plugin.upload_tiles(call["xs"], plan, put)) is not None:
            return array
    uploads = ((shard, is_to_pod) for shard in call["xs"])
    return _upload(uploads, lambda: original(*args, **kwargs))


def _plan_as_tiles(context: HookContext, call: dict[str, Any]) -> tiles.Plan | None:
    aval, sharding = call["aval"], call["sharding"]
    if len(call["xs"]) < _MIN_TILED_DEVICES or not context.settings.folds_large_meshes:
        return None
    return tiles.plan(sharding, aval.shape, aval.dtype) if sharding.is_fully_addressable else None


def shard_args(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    call = (
        dict(zip(("shardings", "layouts", "copy_semantics", "args"), args, strict=False)) | kwargs
    )
    forks.check(each._device_assignment[0].client for each in call["shardings"])
    are_to_pod = (is_ours(each._device_assignment[0].client) for each in call["shardings"])
    return _upload(zip(call["args"], are_to_pod, strict=True), lambda: original(*args, **kwargs))


def _upload(sources: Iterable[tuple[object, bool]], upload: Callable[[], object]) -> object:
    """Returns `upload()`. Each source comes with whether it goes to the pod."""
    unchanging = []
    for source, is_to_pod in sources:
        if not isinstance(source, np.ndarray):
            continue
        if not is_to_pod:
            _borrowed_by_cpu[id(owner(source))] = owner(source)
        elif source.nbytes >= _MIN_BATCH_BYTES:
            unchanging.append(source)
    return _native.upload_as_batch(unchanging, upload) if unchanging else upload()


def may_alias_numpy(values: np.ndarray[Any, Any]) -> bool:
    """Returns whether `values` may lie in a NumPy array that the cpu backend reads in place."""
    alive = (reference() for reference in _borrowed_by_cpu.valuerefs())
    return any(each is not None and np.may_share_memory(values, each) for each in alive)


def owner(view: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Returns the array of which `view` is a view, or else `view`."""
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view
