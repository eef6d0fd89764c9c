"""Finds what each device of a program would run, without those devices and without machine code.

XLA partitions a module for any number of devices on a client that has one. It is stopped before it
does anything for a CPU's sake.
"""

import collections

from jax.extend.mlir import ir

from pocketpod import hlo
from pocketpod.analysis.device_module import DeviceModule
from pocketpod.compat import engine_devices, partitioner, ragged_dot, xla
from pocketpod.compiler.program import Program


def partition(program: Program) -> bytes:
    """Returns one device's serialized HloModuleProto. Call it through `pipeline.partition`."""
    (device,) = engine_devices.first(1)
    options = program.options.for_engine_devices([device.id] * program.options.device_count)
    return partitioner.partition(program.module, device, options)


def as_stablehlo(hlo_module: bytes) -> ir.Module:
    """Converts what `partition` has returned back to StableHLO."""
    module = hlo.message("HloModuleProto").FromString(hlo_module)
    for computation in module.computations:
        for instruction in computation.instructions:
            if instruction.HasField("mesh_axes_replica_group_list"):
                _list_replica_groups(instruction)
    return xla.to_stablehlo(module.SerializeToString())


def _list_replica_groups(collective: hlo.Message) -> None:
    """Replaces mesh axes by lists of devices, since jaxlib 0.10.2 loses a mesh's order."""
    groups = hlo.mesh_groups(collective.mesh_axes_replica_group_list).tolist()
    collective.ClearField("mesh_axes_replica_group_list")
    for group in groups:
        collective.collective_device_list.replica_groups.add(replica_ids=group)


def costs(view: DeviceModule, *, has_kernels: bool) -> dict[str, float]:
    """Returns what `compiled.cost_analysis()` says of a partitioned view."""
    module = view.proto()
    ragged_dot.mend_flops(module)
    counted = _count(module)
    if not has_kernels:
        return counted
    # XLA:CPU counts -1 for a custom call, where a TPU's compiler counts the kernel's estimate.
    for instruction in (each for block in module.computations for each in block.instructions):
        if instruction.custom_call_target == hlo.KERNEL:
            for name in ("flops", "bytes accessed"):
                estimate = hlo.cost_estimate(instruction, name.replace(" ", "_"))
                counted[name] = counted.get(name, -1) + 1 + estimate
            if estimate := hlo.cost_estimate(instruction, "transcendentals"):
                counted["transcendentals"] = counted.get("transcendentals", 0) + estimate
    return {name: value for name, value in counted.items() if value >= 0}


def _count(module: hlo.Message) -> dict[str, float]:
    """Returns XLA's cost analysis, which by itself would walk a function anew for each call."""
    calls = collections.Counter(
        each.called_computation_ids[0]
        for each in hlo.entry(module).instructions
        if each.opcode == "call" and hlo.OUTLINED in each.frontend_attributes.map
    )
    client = engine_devices.first(1)[0].client
    if not calls:
        return xla.hlo_costs(client, module.SerializeToString())
    total: dict[str, float] = {}
    for callee, count in calls.items():
        part = hlo.extract(module, callee).SerializeToString()
        for name, value in xla.hlo_costs(client, part).items():
            total[name] = total.get(name, 0) + count * value
    return total
