"""Makes the arrays that a pull fills."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from pocketpod import _native
from pocketpod.compat import arrays
from pocketpod.transfer import trees

# Ctrl-C is noticed between two waits.
_WAIT_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class _Target:
    kind: trees.Kind
    aval: Any
    plan: tuple[Any, int, tuple[Any, ...]] | None
    """For an array on the pod; see `_native.Incoming.adopt`."""
    finish: Callable[[jax.Array], jax.Array] | None


def pull(structs: Any, start: Callable[[_native.Incoming], None]) -> Any:
    flat = trees.Flattened(structs, _key)
    targets: list[_Target] = list(flat.each_kind(_target))
    incoming = _native.Incoming(flat.native([target.kind for target in targets]), trees.ALLOCATOR)
    start(incoming)
    results = incoming.adopt(arrays.put, [target.plan for target in targets])

    # No other backend can have an array whose values are yet to come.
    if not targets or not all(target.plan for target in targets):
        while not incoming.wait(_WAIT_SECONDS):
            pass
        for leaf, number in enumerate(flat.numbers):
            if results[leaf] is None:
                results[leaf] = _upload(incoming, leaf, targets[number])
    if any(target.finish for target in targets):
        for leaf, number in enumerate(flat.numbers):
            if finish := targets[number].finish:
                results[leaf] = finish(results[leaf])
    return flat.structure.unflatten(results)


def _key(struct: Any) -> Hashable:
    if not isinstance(struct, jax.ShapeDtypeStruct):
        if not (hasattr(struct, "shape") and hasattr(struct, "dtype")):
            raise TypeError(f"it is a {type(struct).__name__} and not a jax.ShapeDtypeStruct.")
        sharding = getattr(struct, "sharding", None)
        struct = jax.ShapeDtypeStruct(
            struct.shape, jax.dtypes.canonicalize_dtype(struct.dtype, True), sharding=sharding
        )
    sharding = struct.sharding
    if sharding is None:
        sharding = arrays.default_sharding()
    dtype = struct.dtype
    return struct.shape, dtype, sharding, struct.weak_type, arrays.layout_of(struct), arrays.x64()


@functools.lru_cache(maxsize=256)
def _target(
    shape: tuple[int, ...], dtype: Any, sharding: Any, weak: bool, layout: Any, _x64: bool
) -> _Target:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise ValueError("its sharding has an AbstractMesh, which does not say on which devices.")
    kind = trees.describe(shape, dtype, sharding)
    aval = arrays.aval(kind.shape, kind.dtype, kind.sharding, weak_type=weak)
    plan = None
    if kind.is_on_pod:
        marks = np.zeros(_native.MARK_BYTES * (max(kind.slots) + 1), np.uint8)
        strides = [0] * len(kind.tile_shape)
        pieces = [
            np.ndarray(kind.tile_shape, kind.dtype, marks, _native.MARK_BYTES * slot, strides)
            for slot in kind.slots
        ]
        plan = marks, len(pieces), arrays.put_arguments(aval, kind.sharding, pieces, kind.devices)
    return _Target(kind, aval, plan, arrays.finisher(dtype, sharding, layout))


def _upload(incoming: _native.Incoming, leaf: int, target: _Target) -> jax.Array:
    kind = target.kind
    tiles = {
        slot: np.ndarray(kind.tile_shape, kind.dtype, memoryview(incoming.tile(leaf, slot)))
        for slot in set(kind.slots)
    }
    pieces = [tiles[slot] for slot in kind.slots]
    return arrays.put(*arrays.put_arguments(target.aval, kind.sharding, pieces, kind.devices))  # type: ignore[no-any-return]
