"""Runs Pallas kernels through JAX's interpreter, and keeps each recognisable as one op.

In the StableHLO module a kernel is a function of its own, with the attribute `pocketpod.kernel`.
XLA inlines that, so in the HLO every instruction of it has the same facts in its `op_name`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

PRIMITIVES = ("pallas_call", "mpmd_map")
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
        function.attributes["pocketpod.kernel"] = ir.DictAttr.get(
            {"name": ir.StringAttr.get(name), **facts}
        )
    scope = " ".join([f"name={name}", *(f"{cost}={value}" for cost, value in costs.items())])
    inner = ctx.replace(name_stack=ctx.name_stack.extend(f"pocketpod.kernel[{scope}]"))
    results = rule(inner, *args, **{**params, "interpret": params.get("interpret") or True})
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results
