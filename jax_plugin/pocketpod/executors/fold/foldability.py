"""Checks whether a program can be folded, and on global arrays, before any work is spent on it."""

from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.compat.callbacks import (
    PARTITIONED_TARGET,
    WaitingCallback,
    callback_index,
    is_assertion,
)
from pocketpod.compiler.locations import source_of
from pocketpod.compiler.meshes import Meshes
from pocketpod.compiler.stablehlo import callee_of, name_of, shardings_of, signature_attributes
from pocketpod.executors.fold.errors import NeedsPartitioning, Unfoldable
from pocketpod.tpu.kernels import machine

# These ops return their operand, and only say where or how it is to be stored.
HINTS = frozenset(
    (
        "InspectSharding",
        "LayoutConstraint",
        "MoveToDevice",
        "MoveToHost",
        "Sharding",
        "annotate_device_placement",
        "mhlo.copy",
        "sdy.all_gather",
        "sdy.all_reduce",
        "sdy.all_slice",
        "sdy.all_to_all",
        "sdy.collective_permute",
        "sdy.propagation_barrier",
        "sdy.reduce_scatter",
        "sdy.replicated_to_unreduced",
        "sdy.reshard",
        "sdy.sharded_to_unreduced",
        "sdy.sharding_constraint",
        "sdy.sharding_group",
    )
)
SHARD_MAP = "sdy.manual_computation"
_NEED_PARTITIONS = ("sdy.", "SPMD", "CustomSPMDPartitioning", PARTITIONED_TARGET)
_COLLECTIVE_ATTRIBUTES = ("channel_handle", "replica_groups", "source_target_pairs")


def has_effects(op: ir.Operation) -> bool:
    """Returns whether running the op twice differs from running it once, ignoring nested ops."""
    if op.name != "stablehlo.custom_call":
        return bool(op.name == "stablehlo.rng")
    if name_of(op) in machine.TARGETS or is_assertion(op):
        return False  # Devices with the same operands would all fail in the same way, or none.
    flagged = "has_side_effect" in op.attributes and bool(op.attributes["has_side_effect"])
    return flagged or callback_index(op) is not None


def is_unsupported_collective(op: ir.Operation) -> bool:
    """Returns whether the op communicates. The caller has ruled out the collectives that fold."""
    name = name_of(op)
    is_named_so = name == "ragged_all_to_all" or name.endswith(("-start", "-done", "feed"))
    return is_named_so or any(attribute in op.attributes for attribute in _COLLECTIVE_ATTRIBUTES)


def refuse_unfoldable(module: ir.Module, callbacks: Sequence[object]) -> None:
    for *calls, op in _reachable_ops(module, into_shard_maps=True):
        if op.name != "stablehlo.custom_call":
            continue
        if name_of(op) == "CustomSPMDPartitioning":
            raise Unfoldable(f"custom_partitioning{source_of([*calls, op])}")
        index = callback_index(op)
        callback = callbacks[index] if index is not None and index < len(callbacks) else None
        if isinstance(callback, WaitingCallback):
            raise Unfoldable(
                f"the pallas_call {callback.kernel!r}{source_of(calls or [op])}, whose "
                "devices wait for each other in JAX's TPU interpreter"
            )


def outermost_shard_maps(module: ir.Module, devices: int) -> list[ir.Operation]:
    """Returns the shard_maps, or raises NeedsPartitioning if the ops around them depend on it."""
    shardings = signature_attributes(module, "sdy.sharding")
    if any(sdy.TensorShardingAttr(each).unreduced_axes for each in shardings):
        raise NeedsPartitioning

    meshes, found = Meshes(module, devices), []
    for *_, op in _reachable_ops(module, into_shard_maps=False):
        name = name_of(op)
        if name == SHARD_MAP:
            found.append(op)
        elif name in HINTS:
            continue
        elif name.startswith(_NEED_PARTITIONS) or is_unsupported_collective(op):
            raise NeedsPartitioning
        elif devices > 1 and op.name == "stablehlo.custom_call" and has_effects(op):
            # Every device runs such a call, unless it is pinned to one device.
            pinned = shardings_of(op, "sdy.sharding") if "sdy.sharding" in op.attributes else ()
            if not (pinned and meshes.mesh(pinned[0].mesh_or_ref).is_one_device):
                raise NeedsPartitioning
    return found


def _reachable_ops(
    module: ir.Module, *, into_shard_maps: bool
) -> Iterator[tuple[ir.Operation, ...]]:
    """Yields each op that main can reach, once, in a tuple after the calls that lead to it."""
    symbols = ir.SymbolTable(module.operation)
    seen: set[ir.Operation] = set()
    pending: list[tuple[tuple[ir.Operation, ...], ir.Operation]] = [((), symbols["main"].operation)]
    while pending:
        calls, parent = pending.pop()
        for view in (v for region in parent.regions for block in region for v in block.operations):
            op = view.operation
            yield (*calls, op)
            if (function := callee_of(op, symbols)) is not None and function not in seen:
                seen.add(function)
                pending.append(((*calls, op), function))
            elif len(op.regions) and (into_shard_maps or op.name != SHARD_MAP):
                pending.append((calls, op))
