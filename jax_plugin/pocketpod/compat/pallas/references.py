"""Turns Pallas's references, with their indexers and other transforms, into views."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import core
from jax._src.pallas import core as pallas_core
from jax._src.state import indexing, types

from pocketpod.tpu.kernels.kernel import Unsupported
from pocketpod.tpu.kernels.views import Buffer, Index, Slice, View, is_constant

_CHANGE_NO_ELEMENT = ("AccessAssumptionTransform", "MemorySpaceCastTransform")


def stored_type(aval: Any) -> Any:
    """Returns the type of the plain array that is behind a reference, a key or a semaphore."""
    array = core.physical_aval(getattr(aval, "inner_aval", aval))
    return core.ShapedArray(array.shape, array.dtype)


def buffer_for(aval: Any, name: str, *, is_operand: bool = False) -> Buffer:
    stored = stored_type(aval)
    return Buffer(
        name,
        stored.shape,
        np.dtype(stored.dtype),
        holds_semaphores=is_semaphore(aval),
        is_operand=is_operand,
        starts_at_zero=is_semaphore(aval) or memory_of(aval).startswith("acc"),
    )


def is_semaphore(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, pallas_core.semaphore_dtype))


def memory_of(aval: Any) -> str:
    """Returns a name such as "vmem", "any" or "default"."""
    space = getattr(aval, "memory_space", None)
    return str(getattr(space, "memory_space", space)).lower()


def groups_of(aval: Any) -> list[list[Any]]:
    """Returns the groups of references that take turns in a `RefUnion`, or else the one type."""
    is_union = type(aval).__name__ == "AbstractRefUnion"
    return [jax.tree.leaves(group) for group in aval.refs] if is_union else [[aval]]


def names_in(jaxpr: core.Jaxpr, fallbacks: Sequence[str]) -> list[str]:
    """Returns the names that the user gave to the jaxpr's parameters, as far as JAX kept them."""
    names = jaxpr.debug_info.arg_names or ()
    if len(names) != len(fallbacks):
        return [*fallbacks]
    return [name or fallback for name, fallback in zip(names, fallbacks, strict=True)]


def has_array_indices(transforms: Sequence[Any]) -> bool:
    """Returns whether the access is a gather or a scatter, which only a GPU's kernels have."""
    return any(isinstance(t, indexing.NDIndexer) and t.int_indexer_shape for t in transforms)


def resolve(reference: Any, transforms: Sequence[Any] = (), *, is_store: bool = False) -> View:
    if isinstance(reference, types.TransformedRef):
        return resolve(reference.ref, (*reference.transforms, *transforms), is_store=is_store)
    view = reference
    for transform in transforms:
        kind = type(transform).__name__
        if isinstance(transform, indexing.NDIndexer):
            view = view.slice([*map(_index, transform.indices)], may_enter_padding=is_store)
        elif isinstance(transform, types.BitcastTransform):
            view = view.bitcast(np.dtype(transform.dtype))
        elif isinstance(transform, types.ReshapeTransform):
            view = view.reshape(transform.shape)
        elif isinstance(transform, types.TransposeTransform):
            view = view.transpose(transform.permutation)
        elif kind == "PadTransform":
            view = view.pad(transform.shape)
        elif kind == "ExtractAliasedRef":
            view = view[transform.idx]
        elif kind not in _CHANGE_NO_ELEMENT:
            raise Unsupported(f"has a reference with a {kind}.")
    assert isinstance(view, View)
    return view


def with_views(function: Callable[..., None], references: Sequence[Any]) -> None:
    """Calls `function` with a view for each reference, in a branch for each of a `select_ref`."""
    for i, reference in enumerate(references):
        if (choice := _choices(reference)) is not None:
            index, alternatives = choice
            variants = [(*references[:i], each, *references[i + 1 :]) for each in alternatives]
            lax.switch(index, [lambda v=v: with_views(function, v) for v in variants])
            return
    function(*(each if each is None else resolve(each) for each in references))


def _choices(reference: Any) -> tuple[Index, list[Any]] | None:
    if not isinstance(reference, types.TransformedRef):
        return None
    first = next(iter(reference.transforms), None)
    if isinstance(first, types.SelectTransform):
        return first.idx, [*reference.ref]
    if (choice := _choices(reference.ref)) is None:
        return None
    return choice[0], [dataclasses.replace(reference, ref=each) for each in choice[1]]


def _index(index: Any) -> Index | Slice:
    if isinstance(index, indexing.Slice):
        return Slice(number(index.start), number(index.size), index.stride)
    return number(index)


def number(value: Any) -> Index:
    """Returns a traced scalar as it is, and any kind of literal as an int."""
    return int(value) if is_constant(value) else value
