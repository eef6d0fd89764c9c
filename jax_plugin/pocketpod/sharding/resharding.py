"""Reshards arrays where the compiler propagates no shardings: eagerly, and on explicit axes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from pocketpod.compat.ties import Labels


def on_explicit_axes(arrays: Sequence[Any], labels: Labels) -> list[Any]:
    """Reshards each dimension to the explicit axes of the first dimension with the same label."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    sharded = [i for i, sharding in enumerate(shardings) if any(sharding.spec.partitions)]
    if not sharded:
        return list(arrays)
    # A concrete mesh is preferred, since outside `jax.set_mesh` nothing else names the devices.
    is_traced = isinstance(arrays[sharded[0]], jax.core.Tracer)
    mesh = shardings[sharded[0]].mesh if is_traced else arrays[sharded[0]].sharding.mesh
    specs = _unify([sharding.spec for sharding in shardings], labels, {})
    return [
        array
        if spec == sharding.spec and not sharding.mesh.empty
        else jax.reshard(array, NamedSharding(mesh, spec))
        for array, sharding, spec in zip(arrays, shardings, specs, strict=True)
    ]


def eagerly(arrays: Sequence[Any], labels: Labels) -> list[Any] | None:
    """Moves the arrays to the first sharded one's mesh. Returns None if it has no NamedSharding."""
    shardings: list[Any] = [getattr(array, "sharding", None) for array in arrays]
    candidates = [sharding for sharding in shardings if sharding and sharding.num_devices > 1]
    leader = min(candidates, key=lambda sharding: sharding.is_fully_replicated, default=None)
    if not isinstance(leader, NamedSharding):
        return None
    specs = [
        sharding.spec if getattr(sharding, "mesh", None) == leader.mesh else PartitionSpec()
        for sharding in shardings
    ]
    # A fully replicated array does not decide any label's axes.
    decided: dict[int, Any] = {}
    for spec, own in zip(specs, labels, strict=True):
        if any(spec.partitions):
            decided = _axes_by_label(spec, own) | decided
    kinds = [getattr(sharding, "memory_kind", None) for sharding in shardings]
    return [
        jax.device_put(array, NamedSharding(leader.mesh, spec, memory_kind=kind))
        for array, spec, kind in zip(arrays, _unify(specs, labels, decided), kinds, strict=True)
    ]


def _axes_by_label(spec: Any, labels: Sequence[int]) -> dict[int, Any]:
    return dict.fromkeys(labels) | dict(zip(labels, spec.partitions, strict=False))


def _unify(specs: Sequence[Any], labels: Labels, decided: dict[int, Any]) -> list[Any]:
    """Returns specs that agree on each label. One not in `decided` follows its first array."""
    agreed = []
    ranks: dict[int, int] = {}
    for spec, own in zip(specs, labels, strict=True):
        axes = _axes_by_label(spec, own)
        for label in own:
            decided.setdefault(label, axes[label])
            ranks.setdefault(label, len(ranks))
        # A mesh axis can shard only one dimension of an array, so the earlier label keeps it.
        taken: set[str] = set()
        for label in sorted(own, key=ranks.__getitem__):
            wanted = decided[label] or ()
            names = wanted if isinstance(wanted, tuple) else (wanted,)
            axes[label] = tuple(name for name in names if name not in taken) or None
            taken.update(names)
        partitions = tuple(axes.values())
        is_same = PartitionSpec(*partitions) == PartitionSpec(*_axes_by_label(spec, own).values())
        changes = {"unreduced": spec.unreduced - taken, "reduced": spec.reduced - taken}
        agreed.append(spec if is_same else spec.update(partitions=partitions, **changes))
    return agreed
