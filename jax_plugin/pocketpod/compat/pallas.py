"""Runs Pallas kernels through JAX's interpreter, and keeps each recognisable as one op.

In the StableHLO module a kernel is a function of its own, with the attribute `pocketpod.kernel`.
XLA inlines that, so in the HLO every instruction of it has the same facts in its `op_name`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

from pocketpod.compat.callbacks import WaitingCallback
from pocketpod.compat.hooks import install, wrap

PRIMITIVES = ("pallas_call", "mpmd_map")
KERNEL_ATTRIBUTE = "pocketpod.kernel"
_COSTS = ("flops", "transcendentals", "bytes_accessed")


def out_of_line(entry: mlir.LoweringRuleEntry) -> mlir.LoweringRuleEntry:
    """`entry`, but lowering to a call of a function."""
    modes = getattr(core, "Inline", None)  # The older JAX has a bool instead.
    never: Any = False if isinstance(entry.inline, bool) or modes is None else modes.AUTO
    return dataclasses.replace(entry, inline=never)


def interpret(
    rule: Callable[..., Any], ctx: mlir.LoweringRuleContext, *args: Any, **params: Any
) -> Any:
    """Lowers a kernel by its usual `rule`, with the interpreter turned on."""
    body = params.get("jaxpr") or params["jaxprs"][0]
    name = params.get("name") or body.debug_info.func_name
    estimate = params.get("cost_estimate")
    costs = {cost: int(getattr(estimate, cost)) for cost in _COSTS} if estimate else {}

    function = ir.InsertionPoint.current.block.owner
    if "sym_name" in function.attributes and function.attributes["sym_name"].value.startswith(
        PRIMITIVES
    ):
        facts = {cost: mlir.i64_attr(value) for cost, value in costs.items()}
        function.attributes[KERNEL_ATTRIBUTE] = ir.DictAttr.get(
            {"name": ir.StringAttr.get(name), **facts}
        )
    scope = " ".join([f"name={name}", *(f"{cost}={value}" for cost, value in costs.items())])
    inner = ctx.replace(name_stack=ctx.name_stack.extend(f"pocketpod.kernel[{scope}]"))
    if params.get("interpret"):
        _make_cores_wait_for_their_callbacks()
        callbacks = ctx.module_context.host_callbacks
        first = len(callbacks)
        results = rule(inner, *args, **params)
        # Even a kernel that keeps to itself ends with a barrier for all devices of its shard_map.
        is_shared = bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))
        if is_shared and not isinstance(params["interpret"], bool):
            callbacks[first:] = [WaitingCallback(each, name) for each in callbacks[first:]]
    else:
        params["interpret"] = True
        params["out_avals"] = _unvarying(params["out_avals"])
        inner = inner.replace(
            avals_in=_unvarying(ctx.avals_in), avals_out=_unvarying(ctx.avals_out)
        )
        results = _interpret_unasked(name, body, lambda: rule(inner, *args, **params))
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _unvarying(avals: Sequence[Any]) -> tuple[Any, ...]:
    """Types that do not say over which axes of a shard_map they vary.

    The interpreter mixes its own values with the kernel's, which shard_map's check would refuse.
    """
    return tuple(
        aval.update(manual_axis_type=core.ManualAxisType())
        if isinstance(aval, core.ShapedArray)
        else aval
        for aval in avals
    )


def _interpret_unasked(name: str, body: core.Jaxpr, lower: Callable[[], Any]) -> Any:
    advice = (
        f"pocketpod runs the Pallas kernel {name!r} with interpret=True, which does not cover all "
        "of a TPU. Pass interpret=pltpu.InterpretParams(), or trace it under "
        "pltpu.force_tpu_interpret_mode()."
    )
    # That interpreter turns these into collectives, and hangs if a device leaves one out.
    if _talks_to_other_devices(body):
        raise NotImplementedError(f"This kernel communicates between devices. {advice}")
    try:
        with config._check_vma(False):
            return lower()
    except Exception as error:
        error.add_note(advice)
        raise


def _talks_to_other_devices(jaxpr: core.Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "get_barrier_semaphore":
            return True
        if equation.primitive.name in ("dma_start", "semaphore_signal"):
            tree = equation.params.get("tree") or equation.params["args_tree"]
            device_position = -1 if equation.primitive.name == "dma_start" else 3
            if tree.unflatten(equation.invars)[device_position] is not None:
                return True
    return any(map(_talks_to_other_devices, core.subjaxprs(jaxpr)))


@functools.cache
def _make_cores_wait_for_their_callbacks() -> None:
    """The TPU interpreter runs each core as a program without results, and counts on the cpu
    backend to return only when that has ended."""
    from jax._src.pallas.mosaic.interpret import thread_map

    def run_to_end(original: Callable[..., None], *args: object) -> None:
        original(*args)
        jax.effects_barrier()

    install(wrap(thread_map, "_run_jaxpr", run_to_end))
