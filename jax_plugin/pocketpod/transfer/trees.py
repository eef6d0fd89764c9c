"""Describes a tree of arrays for the transport: each leaf's type and tiles."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pocketpod import _native, dtypes
from pocketpod.compat import arrays, registry
from pocketpod.transfer.structure import containers, paths

ALLOCATOR = _native.Allocator()

Made = TypeVar("Made")


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """What leaves of one shape, dtype and sharding have in common. A key counts as its data."""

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
    if dtype == jax.dtypes.float0:  # The gradient of an integer has no values, and no device.
        name, shape, dtype, sharding = "float0", (*shape, 0), np.dtype(bool), None
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise ValueError("it is unreduced. Reshard it first.")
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


class Outline(NamedTuple):
    """All of a tree but its values. Leaves of one kind have the same key, and the same number."""

    structure: Any
    keys: tuple[Any, ...]
    numbers: tuple[int, ...]


def flatten(tree: Any, key_of: Callable[[Any], Hashable]) -> tuple[list[Any], Outline]:
    leaves, structure = jax.tree_util.default_registry.flatten(tree)
    known: dict[Hashable, int] = {}
    numbers: list[int] = []
    try:
        for leaf in leaves:
            numbers.append(known.setdefault(key_of(leaf), len(known)))
    except (TypeError, ValueError, OverflowError) as cause:
        raise _blame(tree, len(numbers), cause) from None
    return leaves, Outline(structure, tuple(known), tuple(numbers))


def each_kind(tree: Any, outline: Outline, make: Callable[..., Made]) -> Iterator[Made]:
    for number, key in enumerate(outline.keys):
        try:
            yield make(*key)
        except (TypeError, ValueError, NotImplementedError) as cause:
            raise _blame(tree, outline.numbers.index(number), cause) from None


def to_native(tree: Any, outline: Outline, kinds: Sequence[Kind]) -> _native.Tree:
    names = "".join(path.replace("\0", "\\0") + "\0" for path in paths(tree))
    texts = (names, containers(tree, outline.structure))
    first, second = (text.encode(errors="backslashreplace") for text in texts)
    return _native.Tree(first, second, [kind.spec for kind in kinds], outline.numbers)


def per_outline(plan: Callable[[Any, Outline], Made]) -> Callable[[Any, Outline], Made]:
    """Caches `plan(tree, outline)` by the outline alone, so that no leaf is kept alive."""

    @functools.lru_cache(maxsize=64)
    def place_for(_outline: Outline) -> list[Made]:
        return []

    def cached(tree: Any, outline: Outline) -> Made:
        try:
            place = place_for(outline)
        except ValueError:  # Static data of a node, such as an array, cannot be compared.
            place = []
        if not place:
            place.append(plan(tree, outline))
        return place[0]

    return cached


def _blame(tree: Any, leaf: int, cause: Exception) -> Exception:
    name = paths(tree)[leaf]
    kind = TypeError if isinstance(cause, TypeError) else ValueError
    return kind(f"Cannot transfer {f'the leaf {name}' if name else 'the array'}: {cause}")
