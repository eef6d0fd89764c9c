"""Takes hold of an offer's values, as they are now."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from pocketpod import _native
from pocketpod.compat import arrays, xla
from pocketpod.transfer import trees

_kind = functools.lru_cache(maxsize=256)(trees.describe)


def offer(tree: Any, publish: Callable[[_native.Outgoing], None]) -> None:
    """Arrays on the pod are shared with the offer. Any others are copied."""
    flat = trees.Flattened(tree, _key)
    kinds = list(flat.each_kind(_kind))
    outgoing = _native.Outgoing(flat.native(kinds), trees.ALLOCATOR)
    values = [*map(arrays.physical_array, flat.leaves)]
    outgoing.share(values, xla.is_ready)

    unready = []
    if not all(kind.is_on_pod for kind in kinds):
        for leaf, (value, number) in enumerate(zip(values, flat.numbers, strict=True)):
            kind = kinds[number]
            if kind.sharding is None:
                outgoing.copy(leaf, 0, np.asarray(value, kind.dtype))
            elif kind.is_on_pod:
                continue
            elif value.is_ready():
                _copy_shards(outgoing, leaf, kind, value)
            else:  # The user may donate the array before we get to read it, but not this copy.
                unready.append((leaf, kind, jax.device_put(value, may_alias=False)))
    publish(outgoing)
    if unready:
        threading.Thread(target=_copy_when_ready, args=(outgoing, unready)).start()


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.Array):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("it is a tracer. Offer arrays outside of jit.")
        if leaf.is_deleted():
            raise ValueError("it has been deleted or donated.")
        return leaf.shape, leaf.dtype, leaf.sharding
    if not isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"it is a {type(leaf).__name__} and not an array.")
    values = np.asarray(leaf)
    return values.shape, jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")), None


def _copy_shards(outgoing: _native.Outgoing, leaf: int, kind: trees.Kind, array: Any) -> None:
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    for slot, device in dict(zip(kind.slots, kind.devices, strict=True)).items():
        with jax.transfer_guard_device_to_host("allow"):
            outgoing.copy(leaf, slot, np.asarray(shards[device]))


def _copy_when_ready(outgoing: _native.Outgoing, unready: list[Any]) -> None:
    try:
        while unready:
            _copy_shards(outgoing, *unready.pop())
    except Exception as cause:
        outgoing.fail(str(cause).encode(errors="backslashreplace"))
