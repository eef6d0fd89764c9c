"""Enumerates the meshes that a pod's devices can form."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils


def shapes(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Yields every way to lay out the devices along that many axes."""
    if axes == 1:
        yield (devices,)
        return
    for rest in (size for size in range(1, devices + 1) if devices % size == 0):
        for tail in shapes(rest, axes - 1):
            yield devices // rest, *tail


def form(
    shape: Sequence[int], names: Sequence[str], devices: Sequence[Any], slices: int, *, split: bool
) -> jax.sharding.Mesh | None:
    """Returns the mesh with `shape` on each slice, or None if JAX refuses to form it.

    The first axis also spans the slices. With `split`, an axis of the torus may be divided.
    """
    with contextlib.suppress(NotImplementedError):
        if slices == 1:
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=split)
        else:
            between = slices, *[1] * (len(shape) - 1)
            grid = mesh_utils.create_hybrid_device_mesh(
                shape, between, devices, allow_split_physical_axes=split
            )
        return jax.sharding.Mesh(grid, tuple(names))
    return None
