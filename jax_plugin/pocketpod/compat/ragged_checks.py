"""Makes a `lax.ragged_all_to_all` fail where a TPU would lose rows or give a wrong gradient."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import ad, batching

from pocketpod.compat import runtime_asserts

PRIMITIVE = "ragged_all_to_all"
_UPGRADE = "JAX before 0.12.1 gets that gradient wrong, on a TPU too. Upgrade JAX."


def require_sound(operand_rows: int, output_rows: int, **slices: jax.Array) -> jax.Array:
    """Checks the slices that this device receives, which are in the order of their starts."""
    size = slices["size"]
    sends = "device {sender} of its group sends {size} rows to device {receiver}"
    mismatch = (
        f"{sends} (send_sizes[{{i}}]), which expects {{expected}} (recv_sizes[{{j}}]). Make "
        "recv_sizes with lax.all_to_all(send_sizes, axis_name, 0, 0, tiled=True)."
    )
    overlap = (
        f"{sends} for row {{start}} on (output_offsets[{{i}}]), where another slice fills the rows "
        "up to {filled}. On a TPU the two would overwrite each other. In a gradient, this means "
        "that the forward pass has sent one row twice."
    )
    faults = {
        f"{sends}. A size cannot be negative.": size < 0,
        mismatch: size != slices["expected"],
        **_out_of_bounds(sends, operand_rows, output_rows, slices),
        overlap: (size > 0) & (slices["start"] < slices["filled"]),
    }
    return runtime_asserts.require(PRIMITIVE, faults, **slices)


def _out_of_bounds(
    sends: str, operand_rows: int, output_rows: int, slices: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    def exceeds(offset: jax.Array, rows: int) -> jax.Array:
        return (slices["size"] > 0) & ((offset < 0) | (slices["size"] > rows - offset))

    reading = (
        f"{sends} from row {{source}} on (input_offsets[{{i}}]), which is out of bounds: the "
        f"operand has {operand_rows} rows."
    )
    writing = (
        f"{sends} for row {{start}} on (output_offsets[{{i}}]), which is out of bounds: the "
        f"output has {output_rows} rows. Give it more, or cap the sizes."
    )
    return {
        reading: exceeds(slices["source"], operand_rows),
        writing: exceeds(slices["start"], output_rows),
    }


def batch(
    rule: Callable[..., object],
    axis: Any,
    values: Sequence[Any],
    dims: Sequence[Any],
    **params: Any,
) -> object:
    """Checks each element's bounds, and then applies JAX's rule, which joins them into one op."""
    if all(dim is None for dim in dims):
        return rule(axis, values, dims, **params)
    operand, output, sources, sizes, starts, _ = (
        batching.bdim_at_front(value, dim, axis.size)
        for value, dim in zip(values, dims, strict=True)
    )
    element, i = jnp.indices(sizes.shape)
    plan = {"element": element, "i": i, "source": sources, "size": sizes, "start": starts}
    slices = {name: each.astype(int).ravel() for name, each in plan.items()}
    sends = "element {element} of its batch sends {size} rows"
    faults = _out_of_bounds(sends, operand.shape[1], output.shape[1], slices)
    is_right = runtime_asserts.require(PRIMITIVE, faults, **slices)
    return rule(axis, [*values[:3], jnp.where(is_right, values[3], 0), *values[4:]], dims, **params)


def transpose(
    rule: Callable[..., list[Any]],
    cotangent: Any,
    *arguments: Any,
    axis_name: Hashable,
    axis_index_groups: Sequence[Sequence[int]] | None,
) -> list[Any]:
    """Refuses the two cases in which JAX's own rule is wrong before version 0.12.1."""
    if axis_index_groups and [*axis_index_groups[0]] != [*range(lax.axis_size(axis_name))]:
        raise NotImplementedError(f"This ragged_all_to_all has axis_index_groups. {_UPGRADE}")
    results = rule(cotangent, *arguments, axis_name=axis_name, axis_index_groups=axis_index_groups)
    _, output, _, _, output_offsets, sizes = arguments
    if not ad.is_undefined_primal(output) or isinstance(cotangent, ad.Zero):
        return results
    # That rule finds the rows that were overwritten by counting one slice for each start.
    starts = lax.all_to_all(output_offsets, axis_name, 0, 0, tiled=True)
    ends = jnp.zeros(len(cotangent), int).at[starts + sizes].add(-1)
    marks = jnp.zeros(len(cotangent), int).at[starts]
    is_miscounted = (jnp.cumsum(marks.set(1) + ends) != 0) != (jnp.cumsum(marks.add(1) + ends) > 0)
    message = "an empty slice starts where another does, and the output has a gradient. " + _UPGRADE
    is_right = runtime_asserts.require(PRIMITIVE, {message: is_miscounted})
    return [results[0], jnp.where(is_right, results[1], 0), *results[2:]]
