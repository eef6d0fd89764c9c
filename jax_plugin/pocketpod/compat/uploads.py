"""Tells the plugin where one batch of uploads begins and ends, and notes the cpu backend's."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pocketpod import _native
from pocketpod.compat.registry import is_ours

# For a smaller array, comparing each replica with the first costs less than announcing it.
_MIN_BYTES = 1 << 14
# The cpu backend keeps such an array alive for as long as it shares its memory.
_lent = weakref.WeakValueDictionary[int, np.ndarray[Any, Any]]()


def shard_args(
    original: Callable[..., object],
    shardings: object,
    layouts: object,
    copy_semantics: object,
    args: Sequence[object],
    *rest: object,
    **kwargs: object,
) -> object:
    shared = (shardings, layouts, copy_semantics)
    return _as_batch(args, lambda: original(*shared, args, *rest, **kwargs))


def batched_device_put(original: Callable[..., object], *args: Any, **kwargs: object) -> object:
    _aval, _sharding, shards, devices, *_ = args
    if shards and isinstance(shards[0], np.ndarray) and not is_ours(devices[0].client):
        owners = map(_owner, shards)
        _lent.update((id(owner), owner) for owner in owners if isinstance(owner, np.ndarray))
    if not shards or not _is_large(shards[0]):  # The shards of one array all have one size.
        return original(*args, **kwargs)
    return _as_batch(shards, lambda: original(*args, **kwargs))


def is_numpys(values: np.ndarray[Any, Any]) -> bool:
    """Whether `values` may lie in a NumPy array that the cpu backend reads in place."""
    alive = (reference() for reference in _lent.valuerefs())
    return any(owner is not None and np.may_share_memory(values, owner) for owner in alive)


def _owner(view: Any) -> Any:
    while isinstance(getattr(view, "base", None), np.ndarray):
        view = view.base
    return view


def _is_large(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes >= _MIN_BYTES


def _as_batch(values: Sequence[Any], upload: Callable[[], object]) -> object:
    large = list(filter(_is_large, values))
    return _native.upload_as_batch(large, upload) if large else upload()
