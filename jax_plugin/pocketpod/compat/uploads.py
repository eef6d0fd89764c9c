"""Tells the plugin where one batch of uploads begins and ends."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src.interpreters import pxla

from pocketpod import _native
from pocketpod.compat.hooks import Hook, wrap

# For a smaller array, comparing each replica with the first costs less than announcing it.
_MIN_BYTES = 1 << 14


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
        xs: Sequence[object],
        *rest: object,
        **kwargs: object,
    ) -> object:
        return _as_batch(xs, lambda: original(aval, sharding, xs, *rest, **kwargs))

    return [
        wrap(pxla, "shard_args", shard_args),
        wrap(pxla, "batched_device_put", batched_device_put),
    ]


def _as_batch(values: Sequence[Any], upload: Callable[[], object]) -> object:
    large = [x for x in values if isinstance(x, np.ndarray) and x.nbytes >= _MIN_BYTES]
    return _native.upload_as_batch(large, upload) if large else upload()
