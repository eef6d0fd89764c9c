"""Has Mosaic's lowering judge a kernel. That is Python, so it needs no TPU."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.pallas.mosaic import error_handling

from pocketpod.compat.sources import line_of
from pocketpod.tpu.kernels import jaxprs, unsupported

# Mosaic asks the backend for libtpu's version. It takes one that is not libtpu's to be the newest.
_BACKEND = types.SimpleNamespace(platform="tpu", platform_version="")


class _TpuModule(mlir.ModuleContext):
    def get_backend(self, optional: bool = False) -> Any:
        return _BACKEND


def lower(
    rule: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    params: Mapping[str, Any],
) -> None:
    """Applies the primitive's `rule` for a TPU, into a module that is thrown away."""
    ours = ctx.module_context
    module = _TpuModule(
        platforms=("tpu",),
        backend=None,
        axis_context=ours.axis_context,
        keepalives=[],
        channel_iterator=iter(range(1, 1 << 16)),
        host_callbacks=[],
        lowering_parameters=ours.lowering_parameters,
        context=ours.context,
        traceback_caches=ours.traceback_caches,
        shape_poly_state=ours.shape_poly_state,
    )
    with module.ip:
        holder = ir.Operation.create("func.func", regions=1)
    block = holder.regions[0].blocks.append(*(each.type for each in args))
    throwaway = dataclasses.replace(ctx, module_context=module, platforms=None, tokens_out=None)
    with ir.InsertionPoint(block):
        rule(throwaway, *block.arguments, **params)


def refuse_unsupported(name: str, body: core.Jaxpr) -> None:
    """Raises as JAX does for an error of Mosaic's compiler, if that is known to have one."""
    for equation in jaxprs.equations(body):
        if problem := unsupported.problem_of(equation):
            place = f" at {line}" if (line := line_of(equation)) else ""
            raise error_handling.MosaicError(
                f"A TPU cannot compile the Pallas kernel {name!r}{place}. "
                f"Not implemented: {problem}"
            )


def for_chip_of(ctx: mlir.LoweringRuleContext) -> contextlib.AbstractContextManager[object]:
    """Tells Pallas which chip a module is for. Without a mesh, it asks the default device."""
    backend = ctx.module_context.backend
    return jax.default_device(backend.devices()[0]) if backend else contextlib.nullcontext()
