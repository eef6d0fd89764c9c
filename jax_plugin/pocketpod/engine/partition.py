"""The partitioned view: what each device would run, found without devices and without code.

XLA partitions the program for any number of devices on a client that has one, and is stopped once
it has scheduled the result.
"""

import itertools
import tempfile
from pathlib import Path

from pocketpod import hlo
from pocketpod.analysis import memory
from pocketpod.compat import xla
from pocketpod.engine import description
from pocketpod.engine.source import Source

# These widen bfloat16 to float32 for the CPU's sake, which a TPU does not.
_WIDENING_PASSES = ("float-normalization-bf16", "all-reduce-promotion")

_serial_numbers = itertools.count()


def view(source: Source, device: xla.Device) -> hlo.Message:
    """One device's scheduled HloModuleProto, in the program's own element types."""
    options = source.options_for([device.id] * source.device_count)
    debug = options.executable_build_options.debug_options
    debug.xla_disable_hlo_passes = ",".join(
        filter(None, (debug.xla_disable_hlo_passes, *_WIDENING_PASSES))
    )
    module = hlo.message("HloModuleProto").FromString(_schedule(source, device, options))
    module.name = source.name
    return module


def per_device_module(source: Source, device: xla.Device) -> xla.Module:
    """One device's program in StableHLO, straight from the partitioner.

    The view is of no use for this: by then it is fused and laid out for the CPU.
    """
    options = source.options_for([device.id] * source.device_count)
    with tempfile.TemporaryDirectory(prefix="pocketpod-") as folder:
        xla.dump_after_partitioning(options, folder)
        _schedule(source, device, options)
        dump = max(Path(folder).glob("*.after_spmd-partitioning.*.pb")).read_bytes()
    module = hlo.message("HloProto").FromString(dump).hlo_module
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


def _schedule(source: Source, device: xla.Device, options: xla.CompileOptions) -> bytes:
    xla.rename_module(source.module, f"pocketpod_view_{next(_serial_numbers)}_")
    try:
        return xla.compile_until_scheduled(source.module, device, options)
    finally:
        xla.rename_module(source.module, source.name)


def describe(source: Source, module: hlo.Message, device: xla.Device) -> description.Description:
    """By its view."""
    return description.describe(
        source,
        module,
        costs=xla.hlo_costs(device.client, module.SerializeToString()),
        temporary_bytes=memory.temporary_bytes(module),
    )
