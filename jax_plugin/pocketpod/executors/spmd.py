"""The spmd executor: XLA:CPU's own partitioned program, on a CPU device for each pod device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from pocketpod import _native, hlo
from pocketpod.compat import xla
from pocketpod.compiler import description, partitioning, stablehlo
from pocketpod.compiler.description import ArraySpec, Description
from pocketpod.compiler.passes import lower_checks
from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.executors import runner
from pocketpod.executors.callback_guard import CallbackGuard
from pocketpod.executors.devices import Devices

MAX_DEVICES = 256
"""Beyond this, XLA:CPU runs out of threads for a collective's participants and deadlocks."""


def prepare(
    source: Program,
    devices: Devices,
    stored: Compiled | None = None,
    across_hosts: tuple[xla.Device, ...] = (),
) -> runner.Prepared:
    """Compiles `source`, unless an earlier compile has `stored` its machine code.

    A program that spans hosts runs on the engine devices that are given for that.
    """
    ours = across_hosts or devices.first(source.device_count)
    options = source.options_for([device.id for device in ours])
    can_strand = source.callbacks and source.device_count > 1
    guard = CallbackGuard() if can_strand or lower_checks.are_among(source.callbacks) else None
    if stored and stored.machine_code:
        executable = xla.load_executable(stored.machine_code, ours, options)
    else:
        callbacks = guard.guard_callbacks(source.callbacks) if guard else source.callbacks
        executable = xla.compile_module(_in_one_memory(source), ours, options, callbacks)

    described = _describe(source, executable, devices, stored.view if stored else b"")

    def with_layout_ids(ports: Sequence[ArraySpec]) -> list[ArraySpec]:
        return [dataclasses.replace(p, layout_id=devices.layout_id((ours, p.shape))) for p in ports]

    parameters, results = with_layout_ids(described.parameters), with_layout_ids(described.results)
    shapes = [port.shape for port in results]
    loaded = runner.load(executable, ours, results, shapes, has_callbacks=bool(source.callbacks))
    return runner.Prepared(
        dataclasses.replace(
            described,
            parameters=parameters,
            results=results,
            code_bytes=executable.get_compiled_memory_stats().generated_code_size_in_bytes,
            machine_bytes=loaded.machine_bytes,
            may_block=loaded.may_block,
        ),
        runner.Executor(
            guard.guard_runner(loaded.runner) if guard else loaded.runner,
            functools.partial(_import, parameters, ours),
        ),
        lambda: Compiled("spmd", loaded.serialize(), described.other_view),
    )


def _in_one_memory(source: Program) -> xla.Module:
    """The engine's arrays are all of one kind. jaxlib aborts if one is donated to another."""
    has = functools.partial(stablehlo.has_port_attribute, source.module)
    on_the_host = ("mhlo.memory_kind", "pinned_host", "unpinned_host")
    if has(*on_the_host) and (has("tf.aliasing_output") or has("jax.buffer_donor")):
        return stablehlo.without_port_attribute(source.module, *on_the_host)
    return source.module


def _describe(
    source: Program, executable: xla.Executable, devices: Devices, stored_view: bytes
) -> Description:
    module = hlo.message("HloModuleProto").FromString(xla.optimized_hlo(executable))
    costs = executable.cost_analysis()
    # Partitioning again would add a third to the compile of a single op, and tell nothing new.
    if _is_one_kernel(module) and not source.has_emulated_ops:
        described = description.describe(source, module, module, costs)
        if described.device_memory.temp_bytes == 0:
            return described
    if "InspectSharding" in source.op_names:  # The compile has already called these.
        stablehlo.remove_ops(source.module, frozenset(["InspectSharding"]))
    view = partitioning.view(source, devices.first(1)[0], stored_view)
    if source.has_emulated_ops:
        costs = partitioning.costs(source, view, devices.first(1)[0])
    return description.describe(source, module, view, costs)


def _is_one_kernel(module: hlo.Message) -> bool:
    free = ("bitcast", "constant", "parameter", "tuple")
    kernels = [each.opcode for each in hlo.entry(module).instructions if each.opcode not in free]
    return kernels in ([], ["copy"], ["fusion"])


def _import(
    parameters: Sequence[ArraySpec],
    devices: tuple[xla.Device, ...],
    parameter: int,
    pieces: Sequence[_native.HostView],
    _stacking: Sequence[int],
) -> jax.Array:
    shape = parameters[parameter].shape
    array = runner.upload(pieces, shape, devices)
    return array if shape.is_row_major else _relayout(shape, devices)(array)


@functools.lru_cache(maxsize=256)
def _relayout(
    shape: hlo.Shape, devices: tuple[xla.Device, ...]
) -> Callable[[jax.Array], jax.Array]:
    """Brings row-major pieces into the layout of `shape`, which jaxlib can only do by a program."""
    dims, dtype = runner.as_array(shape)
    executable = xla.compile_identity(dims, dtype, shape.minor_to_major, devices)
    start = xla.starter(executable, devices)
    take_results = xla.result_taker([(dims, dtype)], devices)
    return lambda array: take_results(start([array], False))[0]
