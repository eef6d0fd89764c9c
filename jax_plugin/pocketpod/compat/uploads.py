"""Tells the plugin where one batch of uploads begins and ends, and notes the cpu backend's."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src.interpreters import pxla

from pocketpod import _native
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.compat.registry import is_ours

# For a smaller array, comparing each replica with the first costs less than announcing it.
_MIN_BYTES = 1 << 14
# The cpu backend keeps such an array alive for as long as it shares its memory.
_lent = weakref.WeakValueDictionary[int, np.ndarray[Any, Any]]()


def hooks() -> list[Hook]:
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

    def batched_device_put(
        original: Callable[..., object],
        aval: object,
        sharding: object,
        xs: Sequence[Any],
        devices: Sequence[Any],
        *rest: object,
        **kwargs: object,
    ) -> object:
        if xs and isinstance(xs[0], np.ndarray) and not is_ours(devices[0].client):
            _lent.update(
                (id(owner), owner) for owner in map(_owner, xs) if isinstance(owner, np.ndarray)
            )
        if not xs or not _is_large(xs[0]):  # The pieces of one array all have one size.
            return original(aval, sharding, xs, devices, *rest, **kwargs)
        return _as_batch(xs, lambda: original(aval, sharding, xs, devices, *rest, **kwargs))

    return [
        wrap(pxla, "shard_args", shard_args),
        wrap(pxla, "batched_device_put", batched_device_put),
    ]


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
