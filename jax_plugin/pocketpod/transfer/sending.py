"""Takes hold of an offer's values, as they are now."""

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
    copied: Sequence[tuple[int, trees.Kind]]
    """The leaves that are not on the pod. The others are shared with the offer."""


def offer(tree: Any, publish: Callable[[_native.Outgoing], None]) -> None:
    values, outline = trees.flatten(tree, _key)
    plan = _plan(tree, outline)
    if plan.has_keys:
        values = [*map(arrays.physical_array, values)]
    outgoing = _native.Outgoing(plan.tree, trees.ALLOCATOR)
    outgoing.share(values, xla.is_ready)
    unready = []
    for leaf, kind in plan.copied:
        if kind.sharding is None:
            value = np.empty(kind.shape, kind.dtype) if 0 in kind.shape else values[leaf]
            outgoing.copy(leaf, 0, np.asarray(value, kind.dtype))
            continue
        shards = {shard.device: shard.data for shard in values[leaf].addressable_shards}
        for slot, device in dict(zip(kind.slots, kind.devices, strict=True)).items():
            if shards[device].is_ready():
                _copy(outgoing, leaf, slot, shards[device])
            else:  # The user may donate the array before we get to read it, but not this copy.
                unready.append((leaf, slot, jax.device_put(shards[device], may_alias=False)))
    publish(outgoing)
    if unready:
        threading.Thread(target=_copy_when_ready, args=(outgoing, unready)).start()


@trees.per_outline
def _plan(tree: Any, outline: trees.Outline) -> _Plan:
    kinds = list(trees.each_kind(tree, outline, trees.describe))
    leaves = enumerate(kinds[number] for number in outline.numbers)
    return _Plan(
        trees.to_native(tree, outline, kinds),
        has_keys=any(kind.dtype != key[1] for kind, key in zip(kinds, outline.keys, strict=True)),
        copied=[(leaf, kind) for leaf, kind in leaves if not kind.is_on_pod],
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
