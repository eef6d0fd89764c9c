"""Makes a program's estimate, once, for whoever asks first: an executor or the engine."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod import hlo
from pocketpod.analysis.device_module import DeviceModule
from pocketpod.analysis.estimate import Estimate, Mesh
from pocketpod.analysis.memory import usage
from pocketpod.compiler import device_paths, layouts, pipeline, signature, stablehlo
from pocketpod.compiler.program import Program

# A program with more ops is rarely one kernel, so its estimate costs no more for coming first.
_MAX_OPS_BOUNDED = 500


class Estimator:
    def __init__(
        self,
        imported: Program,
        limit_bytes: int | None = None,
        saved_view: bytes = b"",
        memory: usage.Footprint | None = None,
    ) -> None:
        """Estimates for devices with `limit_bytes` of HBM, or with their chip's if that is None.

        A saved executable may come with its view, and another host's compile with its memory.
        """
        self._program, self._saved_view = pipeline.for_view(imported), saved_view
        self._capacity, self._memory = usage.Capacity.of(imported.pod, limit_bytes), memory
        self._estimate: Estimate | None = None

    def estimate(self) -> Estimate:
        if self._estimate is None:
            view = self._saved_view or pipeline.partition(self._program)
            self._estimate = self._estimate_of(signature.read(self._program, view), self._capacity)
        return self._estimate

    def exceeds(self, limit_bytes: int) -> bool:
        """Returns whether the program needs more HBM than this, without compiling it.

        A small program that is far below the limit is not partitioned for that. See `offer`.
        """
        if _surely_fits(self._program, limit_bytes):
            return False
        return self.estimate().device_memory.total_bytes > limit_bytes

    def is_view_of(self, program: Program) -> bool:
        """Returns whether partitioning `program` would give the view, as it does for most."""
        return program.module is self._program.module

    def offer(self, program: Program, compiled: DeviceModule) -> None:
        """Takes XLA:CPU's module for the view, if that is one kernel without temporaries.

        Every eager op is such a program. Partitioning it a second time would add a third to its
        compile, and would tell nothing new.
        """
        if self._estimate is None and self.is_view_of(program) and _is_one_kernel(compiled):
            # Without VMEM, no temporary can go unnoticed.
            estimate = self._estimate_of(compiled, usage.Capacity(self._capacity.hbm_bytes, 0))
            if estimate.device_memory.temp_bytes == 0:
                self._estimate = estimate

    def _estimate_of(self, view: DeviceModule, capacity: usage.Capacity) -> Estimate:
        program, devices = self._program, self._program.options.device_count
        meshes = [*_meshes(program)] if devices > 1 else []
        device, host, recomputed = self._memory or usage.estimate(view, devices, capacity)
        has_host_work = stablehlo.HOST_WORK in program.op_names
        return Estimate(
            program.name,
            view,
            device,
            host,
            meshes,
            program.findings,
            recomputed,
            flags=program.options.tpu_flags,
            host_lines=device_paths.lines_on_the_host(program.module) if has_host_work else (),
        )


def _surely_fits(program: Program, limit_bytes: int) -> bool:
    """Returns whether a small program would fit even with all of its values whole and at once."""
    ops, room = 0, limit_bytes

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal ops, room
        ops += 1
        # The operands stand for the copies that a loop, a call or a result may need.
        room -= sum(_most_bytes(value.type) for value in (*op.operands, *op.results))
        is_open = room >= 0 and ops <= _MAX_OPS_BOUNDED
        return ir.WalkResult.ADVANCE if is_open else ir.WalkResult.INTERRUPT

    main = ir.SymbolTable(program.module.operation)["main"]
    room -= sum(_most_bytes(each.type) for each in main.regions[0].blocks[0].arguments)
    program.module.operation.walk(visit)
    has_layouts = stablehlo.signature_attributes(program.module, layouts.ATTRIBUTE)
    return room >= 0 and ops <= _MAX_OPS_BOUNDED and not has_layouts


def _most_bytes(type_: Any) -> int:
    return _padded_bytes(tuple(getattr(type_, "shape", ())))


@functools.lru_cache(maxsize=256)
def _padded_bytes(dims: tuple[int, ...]) -> int:
    """Returns the size on a TPU of an array of the widest type. A dynamic length counts as 1."""
    return hlo.Shape("c128", tuple(max(length, 1) for length in dims), ()).bytes_on_chip


def _is_one_kernel(module: DeviceModule) -> bool:
    free = ("bitcast", "constant", "parameter", "tuple")
    instructions = hlo.entry(module.proto()).instructions
    kernels = [each.opcode for each in instructions if each.opcode not in free]
    return kernels in ([], ["copy"], ["fusion"])


def _meshes(program: Program) -> Iterator[Mesh]:
    """Yields the meshes that have all of the program's devices."""
    for op in program.module.body.operations:
        if op.operation.name == "sdy.mesh":
            dialect: Any = sdy
            mesh = dialect.MeshAttr(op.attributes["mesh"])
            axes = [dialect.MeshAxisAttr(axis) for axis in mesh.axes]
            sizes = tuple(axis.size for axis in axes)
            if math.prod(sizes) == program.options.device_count:
                yield Mesh(tuple(axis.name for axis in axes), sizes, tuple(mesh.device_ids))
