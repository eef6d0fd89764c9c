"""The lowering rules of the pocketpod platform: a TPU's while posing, and else the cpu backend's.

They are looked up in JAX's own tables at each use, so they follow JAX's releases, and include the
rules that a library registers later. Lowering whole modules under one of those names would be
simpler, but `jax.export` would then record the wrong platform.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compat import emulation, lower_as, ragged, ragged_dot, xla
from pocketpod.compat.context import HookContext
from pocketpod.compat.pallas import lowering as pallas
from pocketpod.config import PLATFORM

Context = mlir.LoweringRuleContext
Rule = Callable[..., Any]
Branches = Sequence[tuple[str, ...] | None]
"""For each branch of a `platform_dependent`, its platforms, or None for the default."""

ASK_FOR_THE_PLATFORM = ("buffer_callback", "pmax", "pmin", "psum", "pxor")
"""These primitives have one rule for all platforms, which refuses some by their name."""

# The estimate is a TPU's even without posing. The cpu backend's rules would drop a move to the
# host, and roll the random bits' hash into a loop that a TPU does not have. The results are equal.
_ALWAYS_AS_ON_A_TPU = ("device_put", "threefry2x32")


class _Rules(collections.UserDict[core.Primitive, mlir.LoweringRuleEntry]):
    """The rules that are registered for pocketpod, or else for the platform that it imitates.

    `overrides` wrap a primitive's usual rule. They go by name, so that no module that defines a
    primitive has to be imported before the user does.
    """

    def __init__(self, context: HookContext, overrides: Mapping[str, Rule]) -> None:
        super().__init__()
        self._context, self._overrides = context, overrides

    def __contains__(self, primitive: Any) -> bool:
        is_ours = primitive in self.data or primitive.name in self._overrides
        return is_ours or primitive in self._imitated(primitive)

    def __missing__(self, primitive: core.Primitive) -> mlir.LoweringRuleEntry:
        override = self._overrides.get(primitive.name)
        if override is None:
            return self._imitated(primitive)[primitive]
        usual = self._imitated(primitive).get(primitive) or mlir._lowerings[primitive]
        entry = dataclasses.replace(usual, rule=functools.partial(override, usual.rule))
        is_emulated = primitive.name in (*pallas.PRIMITIVES, ragged.PRIMITIVE)
        return emulation.out_of_line(entry) if is_emulated else entry

    def _imitated(self, primitive: core.Primitive) -> dict[core.Primitive, mlir.LoweringRuleEntry]:
        is_tpu = self._context.settings.pose_as_tpu or primitive.name in _ALWAYS_AS_ON_A_TPU
        return mlir._platform_specific_lowerings["tpu" if is_tpu else "cpu"]


def register_platform(context: HookContext) -> None:
    """Gives JAX the lowering rules for the platform pocketpod, and lets it donate there."""

    def claim(branches: Branches) -> Branches:
        """Adds the name pocketpod to the platforms of the branch that is to be taken."""
        for wanted in (PLATFORM, lower_as.imitated_platform(context), None):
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
        taken = lower_as.imitated_platform(context)
        if PLATFORM in exported.platforms:
            taken = PLATFORM
        elif {"cpu", "tpu"} <= {*exported.platforms} and _has_mosaic_kernels(exported):
            taken = "cpu"  # Nothing here runs Mosaic's code.
        platforms = tuple(PLATFORM if name == taken else name for name in exported.platforms)
        return rule(
            ctx, *args, exported=dataclasses.replace(exported, platforms=platforms), **params
        )

    overrides: dict[str, Rule] = dict.fromkeys(
        pallas.PRIMITIVES, functools.partial(pallas.lower, context)
    )
    overrides |= dict.fromkeys(ASK_FOR_THE_PLATFORM, functools.partial(lower_as.imitated, context))
    overrides.update(
        call_exported=call_exported,
        cond=cond,
        platform_index=platform_index,
        ragged_all_to_all=ragged.lower,
        ragged_dot_general=functools.partial(ragged_dot.lower, context),
    )
    rules: Any = _Rules(context, overrides)
    mlir._platform_specific_lowerings[PLATFORM] = rules
    mlir._platforms_with_donation.append(PLATFORM)


def _has_mosaic_kernels(exported: Any) -> bool:
    module = xla.parse_module(exported.mlir_module_serialized)
    calls: list[Any] = ir.get_ops_of_type(module, stablehlo.CustomCallOp)
    return any(call.call_target_name.value == emulation.MOSAIC_KERNEL for call in calls)
