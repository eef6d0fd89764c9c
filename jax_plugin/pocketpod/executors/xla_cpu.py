"""Compiles a module with XLA:CPU and makes a runner of it. Every executor ends here."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pocketpod import _native, dtypes, hlo
from pocketpod.analysis.device_module import ArraySpec
from pocketpod.compat import xla
from pocketpod.compiler.passes.lower_runtime_asserts import AssertCallback
from pocketpod.executors.callback_guard import CallbackGuard
from pocketpod.executors.interface import Runner

# XLA:CPU runs a program with fewer flops on the calling thread.
_INLINE_FLOPS = 1000
_BRIEF_DEVICES = 16
_BRIEF_BYTES = 1 << 20


class CpuExecutable:
    def __init__(
        self,
        code: xla.Module | bytes,
        devices: tuple[xla.Device, ...],
        options: xla.CompileOptions,
        callbacks: Sequence[object] = (),
    ) -> None:
        """Compiles `code` if it is a module, and loads it if it is saved machine code."""
        self._devices, self._has_callbacks = devices, bool(callbacks)
        has_asserts = any(isinstance(each, AssertCallback) for each in callbacks)
        self._guard = CallbackGuard() if has_asserts or (callbacks and len(devices) > 1) else None
        # XLA:CPU would save a loaded executable without its kernels.
        self._loaded_code = code if isinstance(code, bytes) else b""
        if isinstance(code, bytes):
            self._executable = xla.load_executable(code, devices, options)
        else:
            callbacks = self._guard.guard_callbacks(callbacks) if self._guard else callbacks
            self._executable = xla.compile_module(code, devices, options, callbacks)
        self.costs: dict[str, float] = self._executable.cost_analysis()
        self.memory = self._executable.get_compiled_memory_stats()

    def optimized_hlo(self) -> bytes:
        return xla.optimized_hlo(self._executable)

    def runner(self, results: Sequence[ArraySpec], shapes: Sequence[hlo.Shape]) -> Runner:
        """`shapes` are those that the results have on each engine device."""
        devices, memory = self._devices, self.memory
        runs_inline = self.costs.get("flops", 0) < _INLINE_FLOPS
        may_block = self._has_callbacks or (runs_inline and self._has_unknown_cost())
        accessed = self.costs.get("bytes accessed", 0)
        is_small = len(devices) <= _BRIEF_DEVICES and accessed < _BRIEF_BYTES
        local = sum(device.process_index == device.client.process_index() for device in devices)
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        runner = Runner(
            start=xla.starter(self._executable, devices),
            take_token=xla.take_token,
            take_results=xla.result_taker([*map(as_array, shapes)], devices),
            is_ready=xla.is_ready,
            wait=xla.wait,
            read=xla.read,
            results=results,
            devices=local,
            is_brief=runs_inline and is_small and not may_block and local == len(devices),
            may_block=may_block,
            machine_bytes=local * (new_outputs + memory.temp_size_in_bytes),
        )
        return self._guard.guard_runner(runner) if self._guard else runner

    def machine_code(self) -> bytes:
        """Returns nothing if the code cannot be saved, as with callbacks and some sorts."""
        if self._has_callbacks or self._loaded_code:
            return self._loaded_code
        try:
            return bytes(self._executable.serialize())
        except jax.errors.JaxRuntimeError as cause:
            if not str(cause).startswith("UNIMPLEMENTED"):
                raise
            return b""

    def _has_unknown_cost(self) -> bool:
        """XLA's cost analysis counts a loop's body once, and a custom call not at all."""
        module = hlo.message("HloModuleProto").FromString(self.optimized_hlo())
        return any(
            instruction.opcode in ("while", "custom-call")
            for computation in module.computations
            for instruction in computation.instructions
        )


def as_array(shape: hlo.Shape) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Returns the dimensions and the dtype. JAX represents a token by an empty array."""
    return (
        ((0,), np.dtype(bool)) if shape.is_token else (shape.dims, dtypes.dtype(shape.element_type))
    )


def upload(
    shards: Sequence[_native.HostView],
    shape: hlo.Shape,
    devices: tuple[xla.Device, ...],
    *,
    copy: bool = False,
) -> jax.Array:
    """Returns an engine array of dense row-major shards, one for each device."""
    dims, dtype = as_array(shape)
    arrays = [np.ndarray(dims, dtype, memoryview(shard)) for shard in shards]
    return xla.upload(arrays, devices, copy=copy)
