"""How the plugin runs a program, whichever executor compiled it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from pocketpod import _native, dtypes, hlo
from pocketpod.compat import xla
from pocketpod.compiler.description import ArraySpec, Description
from pocketpod.compiler.serialization import Compiled

# XLA:CPU runs a program with fewer flops on the calling thread.
_INLINE_FLOPS = 1000
_BRIEF_DEVICES = 16
_BRIEF_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Runner:
    """The steps of a launch, on engine arrays that each have a piece on every engine device.

    The plugin makes the calls itself so that the first five can be built-in functions. That keeps
    a launch cheap, and keeps Ctrl-C from landing after its arguments have been donated.
    """

    start: Callable[[list[jax.Array], bool], Any]
    """Starts a run on these arguments, with a token if the flag is set."""
    take_token: Callable[[Any], object]
    take_results: Callable[[Any], list[jax.Array]]
    is_ready: Callable[[jax.Array], bool]
    wait: Callable[[Any], object]
    """Waits for a token, and raises if its run failed."""
    read: Callable[[jax.Array, int], tuple[npt.NDArray[Any], bool]]
    """A piece of a ready array, and whether that is anything but the piece's very own memory."""
    results: Sequence[ArraySpec]
    devices: int
    """How many of the engine's it runs on in this process."""
    is_brief: bool
    """Whether an idle engine runs it quickly and without fail: on one device, within `start`."""


@dataclasses.dataclass(frozen=True)
class Executor:
    runner: Runner
    import_array: Callable[[int, Sequence[_native.HostView], Sequence[int]], object]
    """The argument for a parameter, from HostArrays; see xla_plugin/runtime/engine.h."""
    adapt: Callable[[Sequence[object]], tuple[Runner, list[jax.Array]]] | None = None
    """For a dry program, or for arguments of which some are stacks: a runner, and its arrays."""


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What an executor makes of a program."""

    description: Description
    executor: Executor
    compiled: Callable[[], Compiled]


@dataclasses.dataclass(frozen=True)
class Loaded:
    """An executable of XLA:CPU's."""

    runner: Runner
    may_block: bool
    machine_bytes: int
    """What a run allocates in this process."""
    serialize: Callable[[], bytes]


def load(
    executable: xla.Executable,
    devices: tuple[xla.Device, ...],
    results: Sequence[ArraySpec],
    shapes: Sequence[hlo.Shape],
    *,
    has_callbacks: bool,
) -> Loaded:
    """`shapes` are those of the results on each of `devices`."""
    costs = executable.cost_analysis()
    runs_inline = costs.get("flops", 0) < _INLINE_FLOPS
    may_block = has_callbacks or (runs_inline and _has_unknown_cost(executable))
    is_small = len(devices) <= _BRIEF_DEVICES and costs.get("bytes accessed", 0) < _BRIEF_BYTES
    local = sum(device.process_index == device.client.process_index() for device in devices)
    runner = Runner(
        start=xla.starter(executable, devices),
        take_token=xla.take_token,
        take_results=xla.result_taker([*map(as_array, shapes)], devices),
        is_ready=xla.is_ready,
        wait=xla.wait,
        read=xla.read,
        results=results,
        devices=local,
        is_brief=runs_inline and is_small and not may_block and local == len(devices),
    )
    sizes = executable.get_compiled_memory_stats()
    allocated = sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    # Machine code cannot be loaded again with its callbacks.
    serialize = bytes if has_callbacks else functools.partial(_machine_code, executable)
    return Loaded(runner, may_block, local * allocated, serialize)


def _machine_code(executable: xla.Executable) -> bytes:
    """Empty if XLA:CPU cannot save it, as with some sorts. Loading then compiles again."""
    try:
        return bytes(executable.serialize())
    except jax.errors.JaxRuntimeError as cause:
        if not str(cause).startswith("UNIMPLEMENTED"):
            raise
        return b""


def _has_unknown_cost(executable: xla.Executable) -> bool:
    """XLA counts a loop's body once, and a custom call not at all."""
    module = hlo.message("HloModuleProto").FromString(xla.optimized_hlo(executable))
    return any(
        instruction.opcode in ("while", "custom-call")
        for computation in module.computations
        for instruction in computation.instructions
    )


def as_array(shape: hlo.Shape) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The dimensions and the dtype. JAX stands in for a token with an empty array."""
    return (
        ((0,), np.dtype(bool)) if shape.is_token else (shape.dims, dtypes.dtype(shape.element_type))
    )


def upload(
    pieces: Sequence[_native.HostView], shape: hlo.Shape, devices: tuple[xla.Device, ...]
) -> jax.Array:
    """An engine array of dense row-major pieces, one for each device."""
    dims, dtype = as_array(shape)
    return xla.upload([np.ndarray(dims, dtype, memoryview(piece)) for piece in pieces], devices)
