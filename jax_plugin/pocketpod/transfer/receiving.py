"""Makes the arrays that a pull fills."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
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
    adoption: tuple[Any, int, tuple[Any, ...]] | None
    """For an array on the pod; see `_native.Incoming.adopt`."""
    finish: Callable[[jax.Array], jax.Array] | None


@dataclasses.dataclass(frozen=True)
class _Plan:
    tree: _native.Tree
    adoptions: list[Any]
    uploaded: Sequence[tuple[int, _Target]]
    """The leaves that are not for the pod."""
    finished: Sequence[tuple[int, Callable[[jax.Array], jax.Array]]]


def pull(structs: Any, start: Callable[[_native.Incoming], None]) -> Any:
    _, outline = trees.flatten(structs, _key)
    plan = _plan(structs, outline)
    incoming = _native.Incoming(plan.tree, trees.ALLOCATOR)
    start(incoming)
    results = incoming.adopt(arrays.put, plan.adoptions)
    # No other backend can have an array whose values are yet to come.
    while (plan.uploaded or not results) and not incoming.wait(_WAIT_SECONDS):
        pass
    for leaf, target in plan.uploaded:
        results[leaf] = _upload(incoming, leaf, target)
    for leaf, finish in plan.finished:
        results[leaf] = finish(results[leaf])
    return outline.structure.unflatten(results)


@trees.per_outline
def _plan(structs: Any, outline: trees.Outline) -> _Plan:
    targets = list(trees.each_kind(structs, outline, _target))
    leaves = list(enumerate(targets[number] for number in outline.numbers))
    return _Plan(
        trees.to_native(structs, outline, [target.kind for target in targets]),
        adoptions=[target.adoption for target in targets],
        uploaded=[(leaf, target) for leaf, target in leaves if not target.adoption],
        finished=[(leaf, target.finish) for leaf, target in leaves if target.finish],
    )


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


def _target(
    shape: tuple[int, ...], dtype: Any, sharding: Any, weak: bool, layout: Any, _x64: bool
) -> _Target:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise ValueError("its sharding has an AbstractMesh, which does not say on which devices.")
    kind = trees.describe(shape, dtype, sharding)
    aval = arrays.aval(kind.shape, kind.dtype, kind.sharding, weak_type=weak)
    adoption = None
    if kind.is_on_pod:
        marks = np.zeros(_native.MARK_BYTES * (max(kind.slots) + 1), np.uint8)
        strides = [0] * len(kind.tile_shape)
        pieces = [
            np.ndarray(kind.tile_shape, kind.dtype, marks, _native.MARK_BYTES * slot, strides)
            for slot in kind.slots
        ]
        adoption = (
            marks,
            len(pieces),
            arrays.put_arguments(aval, kind.sharding, pieces, kind.devices),
        )
    return _Target(kind, aval, adoption, arrays.finisher(dtype, sharding, layout))


def _upload(incoming: _native.Incoming, leaf: int, target: _Target) -> jax.Array:
    kind = target.kind
    tiles = {
        slot: np.ndarray(kind.tile_shape, kind.dtype, memoryview(incoming.tile(leaf, slot)))
        for slot in set(kind.slots)
    }
    pieces = [tiles[slot] for slot in kind.slots]
    return arrays.put(*arrays.put_arguments(target.aval, kind.sharding, pieces, kind.devices))  # type: ignore[no-any-return]
