"""Plans an array whose shards are views of one whole array, which is how fold takes it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax._src import util

from pocketpod import _native, dtypes
from pocketpod.compat import arrays

_Function = TypeVar("_Function")
# JAX clears this kind of cache with its backends, whose devices the keys would keep alive.
cache: Callable[[_Function], _Function] = util.cache(max_size=32, trace_context_in_key=False)


class Plan(NamedTuple):
    """How to make such an array. xla_plugin/python/tiled_arrays.cc reads the fields."""

    tiling: _native.Tiling
    tile_dims: tuple[int, ...]
    dtype: np.dtype[Any]
    element_type: str
    markers: Any
    at_markers: Sequence[Any]
    """What to upload in place of each addressable shard."""


@cache
def plan(sharding: Any, shape: tuple[int, ...], dtype: Any) -> Plan | None:
    """Returns None for an array that is empty, is not split evenly, or has no type of XLA's."""
    tiled = sharding._to_xla_hlo_sharding(len(shape))
    if not (tiled.is_tiled() and math.prod(shape) and dtypes.is_known(dtype)):
        return None
    grid = tiled.tile_assignment_dimensions()[: len(shape)]
    if np.remainder(shape, grid).any():
        return None
    tile_dims = tuple(np.floor_divide(shape, grid).tolist())
    replicas = sharding.num_devices // math.prod(grid)
    tiling = _native.Tiling(
        grid, (np.argsort(tiled.tile_assignment_devices()) // replicas).tolist()
    )
    local = sharding.addressable_devices
    slots = [i for i, device in enumerate(sharding._device_assignment) if device in local]
    markers = arrays.markers(tile_dims, dtype, slots)
    return Plan(tiling, tile_dims, dtype, dtypes.name(dtype), *markers)
