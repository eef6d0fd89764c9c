"""The partitioned view: what each device would run, found without devices and without code.

XLA partitions the program for any number of devices on a client that has one, and is stopped
before it does anything for the CPU's sake.
"""

import dataclasses

from jax.extend.mlir import ir

from pocketpod import hlo
from pocketpod.compat import emulation, partitioner, xla
from pocketpod.compiler import description, stablehlo
from pocketpod.compiler.program import Program

_LAYOUT = "mhlo.layout_mode"
_PLACEMENT = "annotate_device_placement"


def view(source: Program, device: xla.Device, stored: bytes = b"") -> hlo.Message:
    """One device's HloModuleProto, unless an earlier compile has `stored` it."""
    if not stored and source.has_emulated_ops:
        source = dataclasses.replace(source, module=xla.copy_module(source.module))
        emulation.replace(source.module)
    module = hlo.message("HloModuleProto").FromString(stored or partitioned(source, device))
    module.name = source.name
    return module


def partitioned(source: Program, device: xla.Device) -> bytes:
    """Like the view, but serialized, and with the code that stands in for a TPU's ops."""
    if _PLACEMENT in source.op_names:
        source.module.operation.walk(_spell_out_move)
    module = source.module
    if stablehlo.has_port_attribute(module, _LAYOUT, "auto"):
        # The view is taken without the pass that would choose.
        module = stablehlo.without_port_attribute(module, _LAYOUT, "auto")
    options = source.options_for([device.id] * source.device_count)
    return partitioner.partition(module, device, options)


def _spell_out_move(op: ir.Operation) -> ir.WalkResult:
    """The partitioner knows only these forms, into which a TPU's compiler turns JAX's."""
    if stablehlo.name_of(op) == _PLACEMENT:
        is_to_host = "_host" in str(op.attributes["mhlo.frontend_attributes"])
        target = "MoveToHost" if is_to_host else "MoveToDevice"
        op.attributes["call_target_name"] = ir.StringAttr.get(target, op.context)
        op.attributes["has_side_effect"] = ir.BoolAttr.get(False, op.context)
    return ir.WalkResult.ADVANCE


def as_stablehlo(serialized_view: bytes) -> xla.Module:
    module = hlo.message("HloModuleProto").FromString(serialized_view)
    for computation in module.computations:
        for instruction in computation.instructions:
            if instruction.HasField("mesh_axes_replica_group_list"):
                _spell_out_groups(instruction)
    return xla.to_stablehlo(module.SerializeToString())


def _spell_out_groups(collective: hlo.Message) -> None:
    """On its way to StableHLO, the older jaxlib loses the order of a mesh's devices."""
    groups = hlo.mesh_groups(collective.mesh_axes_replica_group_list).tolist()
    collective.ClearField("mesh_axes_replica_group_list")
    for group in groups:
        collective.collective_device_list.replica_groups.add(replica_ids=group)


def describe(source: Program, view: hlo.Message, device: xla.Device) -> description.Description:
    return description.describe(source, view, view, costs(source, view, device))


def costs(source: Program, view: hlo.Message, device: xla.Device) -> dict[str, float]:
    """For `cost_analysis()`. XLA counts -1 for a kernel, where a TPU's has its estimate."""
    counted = xla.hlo_costs(device.client, view.SerializeToString())
    if not source.has_emulated_ops:
        return counted
    for instruction in (each for block in view.computations for each in block.instructions):
        if instruction.custom_call_target == hlo.KERNEL:
            for name in ("flops", "bytes accessed"):
                counted[name] += 1 + hlo.cost_estimate(instruction, name.replace(" ", "_"))
    return {name: value for name, value in counted.items() if value >= 0}
