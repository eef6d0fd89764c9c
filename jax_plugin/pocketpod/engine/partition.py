"""The partitioned view: what each device would run, found without devices and without code.

XLA partitions the program for any number of devices on a client that has one, and is stopped once
it has scheduled the result.
"""

import itertools

from pocketpod import hlo
from pocketpod.analysis import memory
from pocketpod.compat import xla
from pocketpod.engine import description
from pocketpod.engine.devices import Devices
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
    xla.rename_module(source.module, f"pocketpod_view_{next(_serial_numbers)}_")
    try:
        scheduled = xla.compile_until_scheduled(source.module, device, options)
    finally:
        xla.rename_module(source.module, source.name)
    module = hlo.message("HloModuleProto").FromString(scheduled)
    module.name = source.name
    return module


def describe(source: Source, devices: Devices) -> description.Description:
    (device,) = devices.first(1)
    module = view(source, device)
    return description.describe(
        source,
        module,
        form=devices.form,
        costs=xla.hlo_costs(device.client, module.SerializeToString()),
        temporary_bytes=memory.temporary_bytes(module),
    )
