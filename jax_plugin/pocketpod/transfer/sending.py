"""Captures the current values of the arrays in an offer."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from pocketpod import _native
from pocketpod.compat import arrays, xla
from pocketpod.transfer import trees


@dataclasses.dataclass(frozen=True)
class _Plan:
    tree: _native.Tree
    has_keys: bool
    copied: Sequence[tuple[int, trees.LeafType]]
    """The leaves that are not on the pod and so are copied. The offer shares the others."""


def offer(tree: Any, publish: Callable[[_native.Outgoing], None]) -> None:
    values, signature = trees.flatten(tree, _key)
    plan = _plan(tree, signature)
    if plan.has_keys:
        values = [*map(arrays.physical_array, values)]
    outgoing = _native.Outgoing(plan.tree, trees.ALLOCATOR)
    outgoing.share(values, xla.is_ready)
    unready = []
    for leaf, leaf_type in plan.copied:
        if leaf_type.sharding is None:
            shape, dtype = leaf_type.shape, leaf_type.dtype
            value = np.empty(shape, dtype) if 0 in shape else values[leaf]
            outgoing.copy(leaf, 0, np.asarray(value, dtype))
            continue
        shards = {shard.device: shard.data for shard in values[leaf].addressable_shards}
        for slot, device in dict(zip(leaf_type.slots, leaf_type.devices, strict=True)).items():
            if shards[device].is_ready():
                _copy(outgoing, leaf, slot, shards[device])
            else:  # The user may donate the array before we get to read it, but not this copy.
                unready.append((leaf, slot, jax.device_put(shards[device], may_alias=False)))
    publish(outgoing)
    if unready:
        threading.Thread(target=_copy_when_ready, args=(outgoing, unready)).start()


@trees.cache_by_signature
def _plan(tree: Any, signature: trees.TreeSignature) -> _Plan:
    leaf_types = list(trees.map_keys(tree, signature, trees.describe))
    leaves = enumerate(leaf_types[index] for index in signature.key_indices)
    return _Plan(
        trees.to_native(tree, signature, leaf_types),
        has_keys=any(t.dtype != k[1] for t, k in zip(leaf_types, signature.keys, strict=True)),
        copied=[(leaf, leaf_type) for leaf, leaf_type in leaves if not leaf_type.is_on_pod],
    )


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("it is a tracer. Offer arrays outside of jit.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError("it has been deleted or donated.")
        return leaf.shape, leaf.dtype, leaf.sharding
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")), None
    if isinstance(leaf, int | float | complex):
        return (), jax.typeof(leaf).dtype, None
    raise TypeError(f"it is a {type(leaf).__name__} and not an array.")


def _copy(outgoing: _native.Outgoing, leaf: int, slot: int, shard: jax.Array) -> None:
    with jax.transfer_guard_device_to_host("allow"):
        outgoing.copy(leaf, slot, np.asarray(shard))


def _copy_when_ready(outgoing: _native.Outgoing, unready: list[Any]) -> None:
    try:
        while unready:
            _copy(outgoing, *unready.pop())
    except Exception as cause:
        outgoing.fail(str(cause).encode(errors="backslashreplace"))
