"""On explicit mesh axes nothing propagates, so there the arrays are resharded by hand."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from pocketpod.sharding.dims import Labels


def align(arrays: Sequence[Any], labels: Labels) -> list[Any]:
    """Gives each dimension the explicit axes of the first that has its label."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    if not any(any(sharding.spec.partitions) for sharding in shardings):
        return list(arrays)
    mesh = _mesh(arrays, shardings)
    decided: dict[int, Any] = {}
    aligned = []
    for array, sharding, own in zip(arrays, shardings, labels, strict=True):
        # An axis can cut only one dimension of an array, so an earlier array's claim wins.
        taken: set[str] = set()
        axes = dict(zip(own, sharding.spec.partitions, strict=True))
        for label in sorted(own, key=lambda label: label not in decided):
            wanted = _names(decided.setdefault(label, axes[label]))
            axes[label] = tuple(name for name in wanted if name not in taken) or None
            taken.update(wanted)
        spec = sharding.spec.update(
            partitions=tuple(axes.values()),
            unreduced=sharding.spec.unreduced - taken,
            reduced=sharding.spec.reduced - taken,
        )
        is_there = spec == sharding.spec and not sharding.mesh.empty
        aligned.append(array if is_there else jax.reshard(array, NamedSharding(mesh, spec)))
    return aligned


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def _mesh(arrays: Sequence[Any], shardings: Sequence[Any]) -> Any:
    """With its devices if possible, since outside `jax.set_mesh` nothing else tells them."""
    array, sharding = next(
        pair for pair in zip(arrays, shardings, strict=True) if any(pair[1].spec.partitions)
    )
    return sharding.mesh if isinstance(array, jax.core.Tracer) else array.sharding.mesh
