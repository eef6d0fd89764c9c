"""Says where each device's shard of a parameter or a result lies in a folded program's array."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from pocketpod import _native
from pocketpod.compat import xla
from pocketpod.compiler.replica_classes import Indices, ReplicaClasses, indices


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The Python side of a Tiling; see xla_plugin/runtime/tiling.h."""

    grid: tuple[int, ...]
    key: bytes = dataclasses.field(repr=False)
    """The bytes of `tiles`, which has the index of each device's tile in `grid`."""
    is_stack: bool = False

    @classmethod
    def stack(cls, classes: ReplicaClasses, rank: int) -> Self:
        """Returns the tiling for replicas that differ: a stack with a row for each class."""
        return cls((classes.count, *[1] * rank), classes.key, is_stack=True)

    @property
    def tiles(self) -> Indices:
        return np.frombuffer(self.key, np.int32)

    @functools.cached_property
    def classes(self) -> ReplicaClasses:
        return ReplicaClasses.from_labels(self.tiles)

    @functools.cached_property
    def native(self) -> _native.Tiling:
        return _native.Tiling(self.grid, self.tiles.tolist())

    def global_dims(self, shard: Sequence[int]) -> tuple[int, ...]:
        dims = (1, *shard) if self.is_stack else shard
        return tuple(
            tile_count * length for tile_count, length in zip(self.grid, dims, strict=True)
        )


@functools.lru_cache(maxsize=256)
def of_sharding(sharding: bytes, rank: int, devices: int) -> Tiling:
    """Returns the tiling of a serialized OpSharding."""
    assignment = xla.tile_assignment(sharding)
    tiles = np.zeros(devices, np.int32)
    if assignment is None:
        return Tiling((1,) * rank, tiles.tobytes())
    grid = assignment.shape[:rank]
    holders = assignment.reshape(math.prod(grid), -1)
    tiles[holders] = indices(range(len(holders)))[:, None]
    return Tiling(grid, tiles.tobytes())
