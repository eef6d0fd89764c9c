"""The rules for loads, stores and allocations."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pocketpod.compat.pallas import references
from pocketpod.compat.pallas.interpreter import Rule, Site
from pocketpod.tpu.kernels.views import View


def _get(site: Site, reference: Any, *indices: Any, tree: Any) -> Any:
    transforms = tree.unflatten(indices)
    if references.has_array_indices(transforms):
        return site.bind_on_copies(reference, *indices)
    return site.interpreter.machine.load(references.resolve(reference, transforms))


def _swap(site: Site, reference: Any, value: Any, *indices: Any, tree: Any) -> Any:
    transforms = tree.unflatten(indices)
    if references.has_array_indices(transforms):
        return site.bind_on_copies(reference, value, *indices)
    return _store(site, references.resolve(reference, transforms, is_store=True), value, None)


def _masked_load(site: Site, *operands: Any, args_tree: Any, **_: Any) -> Any:
    reference, transforms, mask, other = args_tree.unflatten(operands)
    if references.has_array_indices(transforms):
        return site.bind_on_copies(*operands)
    view = references.resolve(reference, transforms)
    loaded = site.interpreter.machine.load(view, is_masked=mask is not None)
    if mask is None or other is None:
        return loaded
    return jnp.where(mask, loaded, jnp.asarray(other, view.dtype))


def _masked_swap(site: Site, *operands: Any, args_tree: Any, **_: Any) -> Any:
    reference, transforms, value, mask = args_tree.unflatten(operands)
    if references.has_array_indices(transforms):
        return site.bind_on_copies(*operands)
    return _store(site, references.resolve(reference, transforms, is_store=True), value, mask)


def _store(site: Site, view: View, value: Any, mask: Any) -> Any:
    """Returns what the view held before, if that is used."""
    machine, is_masked = site.interpreter.machine, mask is not None
    before = machine.load(view, is_masked=is_masked) if site.is_used or is_masked else value
    machine.store(view, jnp.where(mask, value, before) if is_masked else value, is_masked=is_masked)
    return before


def _run_scoped(site: Site, *constants: Any, jaxpr: Any, **_: Any) -> list[Any]:
    names = references.names_in(jaxpr, ["a scoped buffer"] * len(jaxpr.invars))
    allocated = [_allocate(site, v.aval, name) for v, name in zip(jaxpr.invars, names, strict=True)]
    results = site.interpreter.evaluate(jaxpr, *constants, *allocated)
    for each in allocated:
        for view in [each] if isinstance(each, View) else each:
            site.interpreter.machine.release(view.buffer)
    return results


def _empty_ref(site: Site, **_: Any) -> list[View | Sequence[View]]:
    return [_allocate(site, site.equation.outvars[0].aval, "an empty_ref")]


def _new_ref(site: Site, value: Any, **_: Any) -> View:
    view = references.resolve(_allocate(site, site.equation.outvars[0].aval, "a new_ref"))
    site.interpreter.machine.store(view, value)
    return view


def _allocate(site: Site, aval: Any, name: str) -> View | Sequence[View]:
    """Returns a view, or for a `RefUnion` a view for each member."""
    members = [member for group in references.groups_of(aval) for member in group]
    views = [site.interpreter.machine.declare(references.buffer_for(m, name)) for m in members]
    return views[0] if members[0] is aval else views


def _has_memory_space(_site: Site, _reference: Any, *, memory_space: Any) -> Any:
    """An operand that may be in any memory is taken to be in HBM."""
    return jnp.asarray(str(memory_space) == "hbm")


RULES: dict[str, Rule] = {
    "get": _get,
    "swap": _swap,
    "masked_load": _masked_load,
    "masked_swap": _masked_swap,
    "run_scoped": _run_scoped,
    "empty_ref": _empty_ref,
    "ref": _new_ref,
    "new_ref": _new_ref,
    "has_memory_space": _has_memory_space,
}
