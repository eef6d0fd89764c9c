"""Describes a tree of arrays for the transport: its structure, and each leaf's type and tiles."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pocketpod import _native, dtypes
from pocketpod.compat import arrays, registry

ALLOCATOR = _native.Allocator()


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """What leaves of one shape, dtype and sharding have in common. A PRNG key counts as its data."""

    spec: _native.LeafSpec
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    tile_shape: tuple[int, ...]
    sharding: jax.sharding.Sharding | None
    devices: Sequence[Any]
    """This process's."""
    slots: Sequence[int]
    """For each device, which of the distinct tiles it has."""
    is_on_pod: bool


def describe(shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding | None) -> Kind:
    """Without a sharding, it is a NumPy array."""
    name = str(dtype)
    shape, dtype, sharding = arrays.physical(shape, dtype, sharding)
    try:
        element_type = dtypes.name(dtype)
    except StopIteration:
        raise TypeError(f"its dtype is {name}, which has no fixed form in memory") from None

    tile_shape, tiles = shape, {None: 0}
    if sharding is not None:
        tile_shape = sharding.shard_shape(shape)
        boxes = sharding.addressable_devices_indices_map(shape)
        tiles = {device: _tile(box, shape, tile_shape) for device, box in boxes.items()}
    slot_of_tile = {tile: slot for slot, tile in enumerate(sorted(set(tiles.values())))}
    devices: list[Any] = [] if sharding is None else list(tiles)
    slots = [slot_of_tile[tiles[device]] for device in devices]
    is_on_pod = bool(devices) and registry.is_ours(devices[0].client)
    holders = dict(zip(slots, devices, strict=True)) if is_on_pod else {}
    slot_of_device = {device.id: slot for slot, device in holders.items()}
    spec = _native.LeafSpec(name, element_type, shape, tile_shape, [*slot_of_tile], slot_of_device)
    return Kind(spec, dtype, shape, tile_shape, sharding, devices, slots, is_on_pod)


def _tile(box: Any, shape: Sequence[int], tile_shape: Sequence[int]) -> int:
    tile = 0
    for part, whole, length in zip(box, shape, tile_shape, strict=True):
        if length:
            tile = tile * (whole // length) + (part.start or 0) // length
    return tile


class Flattened:
    """A tree's leaves, each with the number of its kind."""

    def __init__(self, tree: Any, key_of: Callable[[Any], Hashable]) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree)
        self._outline = _outline(tree, self.structure)
        numbers: dict[Hashable, int] = {}
        self.numbers: list[int] = []
        try:
            for leaf in self.leaves:
                self.numbers.append(numbers.setdefault(key_of(leaf), len(numbers)))
        except (TypeError, ValueError) as cause:
            raise self.blame(len(self.numbers), cause) from None
        self._keys = list(numbers)

    def each_kind(self, make: Callable[..., Any]) -> Iterator[Any]:
        for number, key in enumerate(self._keys):
            try:
                yield make(*key)  # type: ignore[misc]
            except (TypeError, ValueError, NotImplementedError) as cause:
                raise self.blame(self.numbers.index(number), cause) from None

    def blame(self, leaf: int, cause: Exception) -> Exception:
        name = self._outline[0].split(b"\0")[leaf].decode()
        kind = TypeError if isinstance(cause, TypeError) else ValueError
        return kind(f"Cannot transfer {f'the leaf {name}' if name else 'the array'}: {cause}")

    def native(self, kinds: Sequence[Kind]) -> _native.Tree:
        return _native.Tree(*self._outline, [kind.spec for kind in kinds], self.numbers)


def _outline(tree: Any, structure: Any) -> tuple[bytes, bytes]:
    """The leaves' paths, and the containers' types. Static fields of a node, such as a function,
    are left out, since they need not compare equal between processes."""
    known = _known_outline(structure)
    if not known:
        paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree))
        names = "".join(path.replace("\0", "\\0") + "\0" for path in paths)
        known.append((names.encode(errors="backslashreplace"), _containers(structure).encode()))
    return known[0]


@functools.lru_cache(maxsize=64)
def _known_outline(_structure: Any) -> list[tuple[bytes, bytes]]:
    """A place to keep it. A cache that took the tree itself would keep its arrays alive."""
    return []


def _containers(structure: Any) -> str:
    node = structure.node_data()
    if node is None:
        return "*"
    return f"{node[0].__name__}({', '.join(map(_containers, structure.children()))})"
