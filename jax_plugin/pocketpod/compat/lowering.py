"""The lowering rules of the pocketpod platform: the cpu backend's, and a few of its own.

Lowering whole modules as cpu would be simpler, but `jax.export` would then record the wrong
platform.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import callback as jax_callback
from jax._src import core, dispatch, xla_bridge
from jax._src.interpreters import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir as public_mlir

from pocketpod.compat import emulation, pallas, ragged, xla
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.config import PLATFORM

Context = mlir.LoweringRuleContext
Rule = Callable[..., Any]
Branches = Sequence[tuple[str, ...] | None]
"""For each branch of a `platform_dependent`, its platforms, or None for the default."""


class _Rules(collections.ChainMap[core.Primitive, mlir.LoweringRuleEntry]):
    """Rules registered for pocketpod, else cpu's, including those that are registered later.

    `overrides` wrap a primitive's usual rule. They go by name, so that no module that defines a
    primitive has to be imported before the user does.
    """

    def __init__(self, overrides: Mapping[str, Rule]) -> None:
        super().__init__({}, mlir._platform_specific_lowerings["cpu"])
        self._overrides = overrides

    def __contains__(self, primitive: Any) -> bool:
        return primitive.name in self._overrides or super().__contains__(primitive)

    def __missing__(self, primitive: core.Primitive) -> mlir.LoweringRuleEntry:
        override = self._overrides.get(primitive.name)
        if override is None:
            raise KeyError(primitive)
        usual = mlir._lowerings[primitive]
        entry = dataclasses.replace(usual, rule=functools.partial(override, usual.rule))
        stands_in = primitive.name in (*pallas.PRIMITIVES, ragged.PRIMITIVE)
        return emulation.out_of_line(entry) if stands_in else entry


def hooks(is_posing: Callable[[], bool]) -> list[Hook]:
    with_memory_kinds: Rule = dispatch._tpu_gpu_device_put_lowering

    def claim(branches: Branches) -> Branches:
        """Adds our name to the branch that we are to take."""
        order = ("tpu", None, "cpu") if is_posing() else ("cpu", None)
        for wanted in (PLATFORM, *order):
            for i, names in enumerate(branches):
                if names is None if wanted is None else wanted in (names or ()):
                    return (*branches[:i], names and (*names, PLATFORM), *branches[i + 1 :])
        return branches

    def platform_index(rule: Rule, ctx: Context, *, platforms: Branches) -> Any:
        return rule(ctx, platforms=claim(platforms))

    def cond(rule: Rule, ctx: Context, *args: Any, **params: Any) -> Any:
        if params.get("branches_platforms") is not None:
            params["branches_platforms"] = claim(params["branches_platforms"])
        return rule(ctx, *args, **params)

    def call_exported(rule: Rule, ctx: Context, *args: Any, exported: Any, **params: Any) -> Any:
        # Where the export holds kernels of its platforms, only cpu's can run.
        needs_cpu = {"cpu", "tpu"} <= {*exported.platforms} and _has_kernels(exported)
        order = ("cpu", "tpu") if needs_cpu else ("tpu", "cpu")
        usable = (PLATFORM, *(order if is_posing() else ("cpu",)))
        taken = next((name for name in usable if name in exported.platforms), None)
        platforms = tuple(PLATFORM if name == taken else name for name in exported.platforms)
        return rule(
            ctx, *args, exported=dataclasses.replace(exported, platforms=platforms), **params
        )

    def device_put(_rule: Rule, *args: Any, **params: Any) -> Any:
        """The cpu backend's drops a move to host memory, which the memory estimate has to see."""
        return with_memory_kinds(*args, **params)

    def interpreted(rule: Rule, ctx: Context, *args: Any, **params: Any) -> Any:
        return pallas.interpret(functools.partial(_as_cpu, rule), ctx, *args, **params)

    overrides: dict[str, Rule] = dict.fromkeys(pallas.PRIMITIVES, interpreted)
    overrides.update(
        buffer_callback=_as_cpu,
        call_exported=call_exported,
        cond=cond,
        device_put=device_put,
        platform_index=platform_index,
        ragged_all_to_all=ragged.lower,
    )
    rules: Any = _Rules(overrides)
    platforms_with_donation = mlir._platforms_with_donation
    return [
        lambda: mlir._platform_specific_lowerings.update({PLATFORM: rules}),
        lambda: platforms_with_donation.append(PLATFORM),
        wrap(jax_callback, "emit_python_callback", _emit_python_callback),
        wrap(public_mlir, "emit_python_callback", _emit_python_callback),
    ]


def _has_kernels(exported: Any) -> bool:
    """Whether an exported function calls LAPACK or a Mosaic kernel."""
    module = xla.parse_module(exported.mlir_module_serialized)
    calls: list[Any] = ir.get_ops_of_type(module, stablehlo.CustomCallOp)
    targets = {call.call_target_name.value for call in calls}
    return emulation.MOSAIC_KERNEL in targets or any(map(xla.is_lapack, targets))


def _emit_python_callback(
    original: Rule,
    ctx: Context,
    callback: object,
    token: object,
    operands: object,
    operand_avals: object,
    result_avals: Sequence[Any],
    **kwargs: Any,
) -> Any:
    emitted = _as_cpu(
        original, ctx, callback, token, operands, operand_avals, result_avals, **kwargs
    )
    if tuple(ctx.module_context.platforms) == (PLATFORM,):
        callbacks = ctx.module_context.host_callbacks
        callbacks[-1] = HostCallback(callbacks[-1], result_avals, has_token=token is not None)
    return emitted


def _as_cpu(rule: Rule, ctx: Context, *args: Any, **params: Any) -> Any:
    """Applies a rule that checks the platform's name against a list of its own."""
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
