"""Cuts an array on one device into the shards of a sharding, without a compile for each.

JAX does that with one program of static slices, for each of which XLA:CPU generates a kernel. That
takes 4 seconds for 256. Dynamic slices differ only in their operands, so they share one kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pocketpod.compat.registry import is_ours

# A shorter program compiles faster, but the queue slows a caller that is many launches ahead.
_LAUNCHES = 8
_MIN_SLICES_PER_LAUNCH = 16


def multi_slice(
    original: Callable[..., object],
    self: Any,
    start_indices: Sequence[Sequence[int]],
    limit_indices: Sequence[Sequence[int]],
    removed_dims: Sequence[Sequence[int]],
) -> object:
    """Returns the same slices as JAX does. They too are on the array's device, and take its HBM."""
    if len(start_indices) >= _MIN_SLICES_PER_LAUNCH and not any(removed_dims) and _can_slice(self):
        # The shards of a sharding all have one shape.
        sizes = tuple(np.subtract(limit_indices[0], start_indices[0]).tolist())
        try:
            return _slice_in_batches(self, np.array(start_indices, np.int32), sizes)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            # A pod runs JAX's program, so that one must decide what fits, and word the error.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
    return original(self, start_indices, limit_indices, removed_dims)


def _slice_in_batches(x: Any, starts: Any, sizes: tuple[int, ...]) -> list[jax.Array]:
    step = max(_MIN_SLICES_PER_LAUNCH, -(-len(starts) // _LAUNCHES))
    batches = (starts[first : first + step] for first in range(0, len(starts), step))
    with jax.transfer_guard_host_to_device("allow"):
        rows = jax.device_put([*np.arange(step, dtype=np.int32)], x.sharding)
        return [s for batch in batches for s in _multi_slice(x, batch, rows[: len(batch)], sizes)]


def _can_slice(x: Any) -> bool:
    is_in_hbm = (
        is_ours(x.sharding._device_assignment[0].client) and x.sharding.memory_kind == "device"
    )
    return bool(is_in_hbm and x.size > 0 and max(x.shape) <= np.iinfo(np.int32).max)


@functools.partial(jax.jit, static_argnums=3)
def _multi_slice(
    x: jax.Array, starts: jax.Array, rows: Sequence[jax.Array], sizes: tuple[int, ...]
) -> list[jax.Array]:
    """Returns a slice for each of `rows`, which are arguments so that XLA cannot inline them."""

    @jax.jit
    def cut(x: jax.Array, starts: jax.Array, row: jax.Array) -> jax.Array:
        def start(axis: int) -> Any:
            if sizes[axis] == x.shape[axis]:
                return np.int32(0)
            at = (row, np.int32(axis))
            return lax.dynamic_slice(starts, at, (1, 1), allow_negative_indices=False).reshape(())

        return lax.dynamic_slice(
            x, [*map(start, range(x.ndim))], sizes, allow_negative_indices=False
        )

    return [cut(x, starts, row) for row in rows]
