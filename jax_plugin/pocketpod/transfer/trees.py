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

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class LeafType:
    """The shape, dtype and tiles of a leaf. A PRNG key is described by its data."""

    spec: _native.LeafSpec
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    tile_shape: tuple[int, ...]
    sharding: jax.sharding.Sharding | None
    devices: Sequence[Any]
    """The sharding's devices that this process can address."""
    slots: Sequence[int]
    """The index of each device's tile among this process's distinct tiles."""
    is_on_pod: bool


def describe(
    shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding | None
) -> LeafType:
    """Returns the type of a leaf. A `sharding` of None stands for a NumPy array."""
    name = str(dtype)
    if dtype == jax.dtypes.float0:  # The gradient of an integer has no values, and no device.
        name, shape, dtype, sharding = "float0", (*shape, 0), np.dtype(bool), None
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise ValueError("it is unreduced. Reshard it first.")
    shape, dtype, sharding = arrays.physical(shape, dtype, sharding)
    try:
        element_type = dtypes.name(dtype)
    except KeyError:
        raise TypeError(f"its dtype is {name}, which has no fixed form in memory") from None

    tile_shape, tiles = shape, {None: 0}
    if sharding is not None:
        tile_shape = sharding.shard_shape(shape)
        boxes = sharding.addressable_devices_indices_map(shape)
        tiles = {device: _tile_index(box, shape, tile_shape) for device, box in boxes.items()}
    slot_of_tile = {tile: slot for slot, tile in enumerate(sorted(set(tiles.values())))}
    devices: list[Any] = [] if sharding is None else list(tiles)
    slots = [slot_of_tile[tiles[device]] for device in devices]
    is_on_pod = bool(devices) and registry.is_ours(devices[0].client)
    device_of_slot = dict(zip(slots, devices, strict=True)) if is_on_pod else {}
    slot_of_device = {device.id: slot for slot, device in device_of_slot.items()}
    spec = _native.LeafSpec(name, element_type, shape, tile_shape, [*slot_of_tile], slot_of_device)
    return LeafType(spec, dtype, shape, tile_shape, sharding, devices, slots, is_on_pod)


def _tile_index(box: Any, shape: Sequence[int], tile_shape: Sequence[int]) -> int:
    tile = 0
    for part, whole, length in zip(box, shape, tile_shape, strict=True):
        if length:
            tile = tile * (whole // length) + (part.start or 0) // length
    return tile


class TreeSignature(NamedTuple):
    """A pytree without its values: the distinct keys of its leaves, and each leaf's key index."""

    structure: Any
    keys: tuple[Any, ...]
    key_indices: tuple[int, ...]


def flatten(tree: Any, key_of: Callable[[Any], Hashable]) -> tuple[list[Any], TreeSignature]:
    leaves, structure = jax.tree_util.default_registry.flatten(tree)
    known: dict[Hashable, int] = {}
    key_indices: list[int] = []
    try:
        for leaf in leaves:
            key_indices.append(known.setdefault(key_of(leaf), len(known)))
    except (TypeError, ValueError, OverflowError) as cause:
        raise _leaf_error(tree, len(key_indices), cause) from None
    return leaves, TreeSignature(structure, tuple(known), tuple(key_indices))


def map_keys(tree: Any, signature: TreeSignature, make: Callable[..., T]) -> Iterator[T]:
    """Yields `make(*key)` for each distinct key. An error names the first leaf with that key."""
    for index, key in enumerate(signature.keys):
        try:
            yield make(*key)
        except (TypeError, ValueError, NotImplementedError) as cause:
            raise _leaf_error(tree, signature.key_indices.index(index), cause) from None


def to_native(tree: Any, signature: TreeSignature, leaf_types: Sequence[LeafType]) -> _native.Tree:
    names = "".join(path.replace("\0", "\\0") + "\0" for path in paths(tree))
    texts = (names, containers(tree, signature.structure))
    names_bytes, containers_bytes = (text.encode(errors="backslashreplace") for text in texts)
    specs = [leaf_type.spec for leaf_type in leaf_types]
    return _native.Tree(names_bytes, containers_bytes, specs, signature.key_indices)


def cache_by_signature(
    plan: Callable[[Any, TreeSignature], T],
) -> Callable[[Any, TreeSignature], T]:
    """Caches `plan(tree, signature)` by the signature alone, so that no leaf is kept alive."""

    @functools.lru_cache(maxsize=64)
    def cell_for(_signature: TreeSignature) -> list[T]:
        return []

    def cached(tree: Any, signature: TreeSignature) -> T:
        try:
            cell = cell_for(signature)
        except ValueError:  # Static data of a node, such as an array, cannot be compared.
            cell = []
        if not cell:
            cell.append(plan(tree, signature))
        return cell[0]

    return cached


def _leaf_error(tree: Any, leaf: int, cause: Exception) -> Exception:
    name = paths(tree)[leaf]
    error_type = TypeError if isinstance(cause, TypeError) else ValueError
    return error_type(f"Cannot transfer {f'the leaf {name}' if name else 'the array'}: {cause}")
