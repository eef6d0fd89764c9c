"""Makes the arrays that a pull fills."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from pocketpod import _native
from pocketpod.compat import arrays
from pocketpod.transfer import trees

# Ctrl-C is noticed between two waits.
WAIT_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class _Target:
    kind: trees.Kind
    put_arguments: Any
    redirect: tuple[Any, int, tuple[Any, ...]] | None
    """For an array on the pod; see `_native.Incoming.redirect_uploads`."""
    finish: Callable[[Any], Any] | None

    @property
    def is_uploaded(self) -> bool:
        return self.kind.sharding is not None and not self.redirect


@dataclasses.dataclass(frozen=True)
class _Plan:
    tree: _native.Tree
    redirects: list[Any]
    uploaded: Sequence[tuple[int, _Target]]
    """The leaves that are not for the pod."""
    finished: Sequence[tuple[int, Callable[[Any], Any]]]


def pull(
    structs: Any,
    memory: _native.BlockRecycler,
    start: Callable[[_native.Incoming], Callable[[], None]],
) -> Any:
    """`start` asks for the arrays, and gives a way to take that back."""
    _, outline = trees.flatten(structs, _key)
    plan = _plan(structs, outline)
    incoming = _native.Incoming(plan.tree, memory)
    # What may fail on this side comes first, or the offer would be used up for nothing.
    with jax.transfer_guard_host_to_device("allow"):
        results = incoming.redirect_uploads(arrays.put, plan.redirects)
    for leaf, finish in plan.finished:
        results[leaf] = finish(results[leaf])
    cancel = start(incoming)
    try:
        # No other backend can have an array whose values are yet to come.
        while (plan.uploaded or not results) and not incoming.wait(WAIT_SECONDS):
            pass
    except BaseException:
        cancel()
        raise
    for leaf, target in plan.uploaded:
        results[leaf] = _upload(incoming, leaf, target)
    return outline.structure.unflatten(results)


@trees.per_outline
def _plan(structs: Any, outline: trees.Outline) -> _Plan:
    targets = list(trees.each_kind(structs, outline, _target))
    leaves = list(enumerate(targets[number] for number in outline.numbers))
    return _Plan(
        trees.to_native(structs, outline, [target.kind for target in targets]),
        redirects=[target.redirect for target in targets],
        uploaded=[(leaf, target) for leaf, target in leaves if target.is_uploaded],
        finished=[(leaf, t.finish) for leaf, t in leaves if t.finish and not t.is_uploaded],
    )


def _key(struct: Any) -> Hashable:
    if type(struct) is not jax.ShapeDtypeStruct:
        struct = _stand_in(struct)
    sharding = getattr(struct, "sharding", None)
    is_committed = sharding is not None
    if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = _on_current_mesh(sharding, mesh)
    weak, layout = getattr(struct, "weak_type", False), arrays.layout_of(struct)
    place = sharding or arrays.default_sharding()
    return struct.shape, struct.dtype, place, is_committed, weak, layout, arrays.x64()


def _stand_in(struct: Any) -> Any:
    if isinstance(struct, int | float | complex):
        aval = jax.typeof(struct)
        return jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type)
    if not isinstance(struct, jax.ShapeDtypeStruct | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"it is a {type(struct).__name__} and not a jax.ShapeDtypeStruct.")
    return struct


def _on_current_mesh(sharding: Any, abstract: jax.sharding.AbstractMesh) -> Any:
    """For what `jax.eval_shape` gives under `jax.set_mesh`."""
    mesh = jax.sharding.get_mesh()
    if mesh.abstract_mesh != abstract:
        raise ValueError("its sharding has an AbstractMesh, which does not say on which devices.")
    return None if mesh.empty else sharding.update(mesh=mesh)


def _target(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Any,
    is_committed: bool,
    weak: bool,
    layout: Any,
    _x64: bool,
) -> _Target:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    kind = trees.describe(shape, dtype, sharding)
    if kind.sharding is None:
        return _Target(kind, None, None, lambda _: np.zeros(shape, dtype))
    aval = arrays.aval(kind.shape, kind.dtype, kind.sharding, weak_type=weak)
    put = functools.partial(
        arrays.put_arguments, aval, kind.sharding, kind.devices, committed=is_committed
    )
    redirect = None
    if kind.is_on_pod:
        markers, pieces = arrays.markers(kind.tile_shape, kind.dtype, kind.slots)
        redirect = markers, len(pieces), put(pieces)
    return _Target(kind, put, redirect, arrays.finisher(dtype, sharding, layout))


def _upload(incoming: _native.Incoming, leaf: int, target: _Target) -> Any:
    kind = target.kind
    tiles = {
        slot: np.ndarray(kind.tile_shape, kind.dtype, memoryview(incoming.tile(leaf, slot)))
        for slot in set(kind.slots)
    }
    with jax.transfer_guard_host_to_device("allow"):
        array = arrays.put(*target.put_arguments([tiles[slot] for slot in kind.slots]))
    return target.finish(array) if target.finish else array
