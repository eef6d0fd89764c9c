"""Applies those of JAX's lowering rules that check the platform's name against their own list."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import xla_bridge
from jax._src.interpreters import mlir

from pocketpod.compat.callbacks import HostCallback
from pocketpod.config import PLATFORM

Rule = Callable[..., Any]


def emit_callback(
    original: Rule,
    ctx: mlir.LoweringRuleContext,
    callback: object,
    token: object,
    operands: object,
    operand_avals: object,
    result_avals: Sequence[Any],
    **kwargs: Any,
) -> Any:
    emitted = apply(original, ctx, callback, token, operands, operand_avals, result_avals, **kwargs)
    if tuple(ctx.module_context.platforms) == (PLATFORM,):
        callbacks = ctx.module_context.host_callbacks
        callbacks[-1] = HostCallback(callbacks[-1], result_avals, has_token=token is not None)
    return emitted


def apply(rule: Rule, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    """Applies `rule` as if the module were for the cpu backend."""
    module = ctx.module_context
    if tuple(module.platforms) != (PLATFORM,):
        return rule(ctx, *args, **params)
    as_cpu = ctx.replace(
        module_context=module.replace(platforms=("cpu",), backend=xla_bridge.get_backend("cpu")),
        platforms=None,
    )
    results = rule(as_cpu, *args, **params)
    if as_cpu.tokens_out is not None and ctx.tokens_out is None:
        ctx.set_tokens_out(as_cpu.tokens_out)
    return results
