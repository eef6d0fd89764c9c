"""Tells the plugin which uploads belong to one call, and notes those of the cpu backend."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pocketpod import _native
from pocketpod.compat import forks
from pocketpod.compat.registry import is_ours

# For a smaller shard, comparing each replica with the first costs less than announcing a batch.
_MIN_BATCH_BYTES = 1 << 14
# The cpu backend keeps each of these arrays alive for as long as it shares its memory.
_borrowed_by_cpu = weakref.WeakValueDictionary[int, np.ndarray[Any, Any]]()


def batched_device_put(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    call = dict(zip(("aval", "sharding", "xs", "devices"), args, strict=False)) | kwargs
    forks.check(device.client for device in call["devices"])
    if not call["xs"] or not isinstance(call["xs"][0], np.ndarray):
        return original(*args, **kwargs)
    is_to_pod = is_ours(call["devices"][0].client)
    uploads = ((shard, is_to_pod) for shard in call["xs"])
    return _upload(uploads, lambda: original(*args, **kwargs))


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
