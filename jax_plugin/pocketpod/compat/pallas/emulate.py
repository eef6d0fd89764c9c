"""Lowers a kernel to the code that runs it here, after holding it to what Mosaic accepts."""

import functools
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.state.types import AbstractLinVal

from pocketpod.compat import emulation, runtime_asserts
from pocketpod.compat.pallas import demand, mosaic, reader, references
from pocketpod.compat.pallas.calls import Call
from pocketpod.tpu.kernels import launch, machine
from pocketpod.tpu.kernels.kernel import Unsupported

_export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update(
    machine.TARGETS, [runtime_asserts.TEXT_TARGET]
)


def lower(
    rule: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    params: Mapping[str, Any],
    axes: Mapping[Hashable, int],
    *,
    poses_as_tpu: bool,
) -> tuple[Any, emulation.Notes]:
    """Returns the kernel's results, and what the passes need to know of it."""
    if any(isinstance(aval, AbstractLinVal) for aval in ctx.avals_in):
        raise NotImplementedError("pocketpod has no pinned buffers, since XLA:CPU lacks them.")
    call, needs = Call.read(ctx.avals_in, params), ""
    with mosaic.for_chip_of(ctx):
        if poses_as_tpu and not call.is_for_sparse_cores:
            mosaic.lower(rule, ctx, args, params)
            mosaic.refuse_unsupported(call.name, call.body)
            needs = demand.of(call).to_json()
        stored = ctx.replace(
            avals_in=[*map(references.stored_type, ctx.avals_in)],
            avals_out=[*map(references.stored_type, ctx.avals_out)],
        )
        run = functools.partial(_run, call, axes, poses_as_tpu)
        emitted = len(ir.InsertionPoint.current.block.operations)
        try:
            with config._check_vma(False), jax.numpy_dtype_promotion("standard"):
                return mlir.lower_fun(run)(stored, *args), emulation.Notes(demand=needs)
        except Exception as error:
            if len(ir.InsertionPoint.current.block.operations) > emitted:
                raise  # The error came after tracing, and has left the module unfinished.
            refusal = f"The Pallas kernel {call.name!r} {_reason(error)}"
            return emulation.placeholders(stored), emulation.Notes(demand=needs, refusal=refusal)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    frames = "".join(traceback.format_exception(error, limit=-3))
    return f"has met a gap in pocketpod's emulation, which is not the kernel's fault.\n{frames}"


def _run(
    call: Call, axes: Mapping[Hashable, int], poses_as_tpu: bool, *operands: jax.Array
) -> list[jax.Array]:
    kernel = reader.read(call, axes, poses_as_tpu=poses_as_tpu)
    report = functools.partial(runtime_asserts.require_empty, f"The Pallas kernel {call.name!r}")
    return launch.launch(kernel, operands, report)
