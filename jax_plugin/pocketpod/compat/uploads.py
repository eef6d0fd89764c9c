"""Tells the plugin which uploads belong to one array, and notes those of the cpu backend."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pocketpod import _native
from pocketpod.compat.registry import is_ours

# For a smaller shard, comparing each replica with the first costs less than announcing a batch.
_MIN_BATCH_BYTES = 1 << 14
# The cpu backend keeps each of these arrays alive for as long as it shares its memory.
_borrowed_by_cpu = weakref.WeakValueDictionary[int, np.ndarray[Any, Any]]()


def batched_device_put(original: Callable[..., object], *args: Any, **kwargs: object) -> object:
    _aval, _sharding, shards, devices, *_ = args
    if not shards or not isinstance(shards[0], np.ndarray):
        return original(*args, **kwargs)
    arrays = [each for each in shards if isinstance(each, np.ndarray)]
    if not is_ours(devices[0].client):
        _borrowed_by_cpu.update((id(owner), owner) for owner in map(_owner, arrays))
    elif arrays[0].nbytes >= _MIN_BATCH_BYTES:  # The shards of one array all have one size.
        return _native.upload_as_batch(arrays, lambda: original(*args, **kwargs))
    return original(*args, **kwargs)


def may_alias_numpy(values: np.ndarray[Any, Any]) -> bool:
    """Returns whether `values` may lie in a NumPy array that the cpu backend reads in place."""
    alive = (reference() for reference in _borrowed_by_cpu.valuerefs())
    return any(owner is not None and np.may_share_memory(values, owner) for owner in alive)


def _owner(view: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view
