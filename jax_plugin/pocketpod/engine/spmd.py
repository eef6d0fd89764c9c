"""The spmd executor: XLA:CPU's own partitioned program, on a CPU device for each pod device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pocketpod import _native, dtypes, hlo
from pocketpod.compat import xla
from pocketpod.engine import description
from pocketpod.engine.callback_guard import CallbackGuard
from pocketpod.engine.devices import Devices
from pocketpod.engine.errors import error
from pocketpod.engine.runner import Runner
from pocketpod.engine.source import Source

MAX_DEVICES = 256
"""Beyond this, XLA:CPU runs out of threads for a collective's participants and deadlocks."""

# XLA:CPU runs a program with fewer flops on the calling thread.
_INLINE_FLOPS = 1000
_BRIEF_DEVICES = 16
_BRIEF_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Prepared:
    description: description.Description
    runner: Runner
    machine_code: Callable[[], bytes]


def prepare(source: Source, devices: Devices, machine_code: bytes = b"") -> Prepared:
    """Compiles `source`, unless there is `machine_code` from an earlier compile of it."""
    if source.device_count > MAX_DEVICES:
        raise error(
            "RESOURCE_EXHAUSTED",
            f"{source.name} spans {source.device_count} devices, and pocketpod runs a program on "
            f"at most {MAX_DEVICES}. Use a smaller mesh, or compile it without running it: "
            'jax.experimental.topologies.get_topology_desc(name, "pocketpod").',
        )
    ours = devices.first(source.device_count)
    options = source.options_for([device.id for device in ours])
    guard = CallbackGuard() if source.callbacks and source.device_count > 1 else None
    if machine_code:
        executable = xla.load_executable(machine_code, ours, options)
    else:
        callbacks = guard.guard_callbacks(source.callbacks) if guard else source.callbacks
        executable = xla.compile_module(source.module, ours, options, callbacks)

    module = hlo.message("HloModuleProto").FromString(xla.optimized_hlo(executable))
    costs = executable.cost_analysis()
    runs_inline = costs.get("flops", 0) < _INLINE_FLOPS
    sizes = executable.get_compiled_memory_stats()
    described = description.describe(
        source,
        module,
        form=devices.form,
        costs=costs,
        temporary_bytes=sizes.temp_size_in_bytes,
        code_bytes=sizes.generated_code_size_in_bytes,
        may_block=bool(source.callbacks) or (runs_inline and _has_unknown_cost(module)),
    )
    runner = Runner(
        start=xla.starter(executable),
        take_token=xla.take_token,
        take_results=xla.result_taker([_as_array(port.shape) for port in described.results], ours),
        is_ready=xla.is_ready,
        wait=xla.wait,
        import_array=functools.partial(
            _import, [port.shape for port in described.parameters], ours
        ),
        read=xla.read,
        is_brief=runs_inline
        and not described.may_block
        and source.device_count <= _BRIEF_DEVICES
        and costs.get("bytes accessed", 0) < _BRIEF_BYTES,
    )
    return Prepared(
        described, guard.guard_runner(runner) if guard else runner, executable.serialize
    )


def _has_unknown_cost(module: hlo.Message) -> bool:
    """XLA counts a loop's body once, and a custom call not at all."""
    return any(
        instruction.opcode in ("while", "custom-call")
        for computation in module.computations
        for instruction in computation.instructions
    )


def _as_array(shape: hlo.Shape) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The dimensions and the dtype. JAX stands in for a token with an empty array."""
    return (
        ((0,), np.dtype(bool)) if shape.is_token else (shape.dims, dtypes.dtype(shape.element_type))
    )


def _import(
    shapes: Sequence[hlo.Shape],
    devices: tuple[xla.Device, ...],
    parameter: int,
    pieces: Sequence[_native.HostView],
) -> jax.Array:
    shape = shapes[parameter]
    dims, dtype = _as_array(shape)
    array = xla.upload([np.ndarray(dims, dtype, memoryview(piece)) for piece in pieces], devices)
    return array if shape.is_row_major else _relayout(shape, devices)(array)


@functools.lru_cache(maxsize=256)
def _relayout(
    shape: hlo.Shape, devices: tuple[xla.Device, ...]
) -> Callable[[jax.Array], jax.Array]:
    """Brings row-major pieces into the layout of `shape`, which jaxlib can only do by a program."""
    dims, dtype = _as_array(shape)
    executable = xla.compile_identity(dims, dtype, shape.minor_to_major, devices)
    start, take_results = xla.starter(executable), xla.result_taker([(dims, dtype)], devices)
    return lambda array: take_results(start([array], False))[0]
