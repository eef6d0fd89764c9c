"""Functions that emulate what a TPU does in one op: a Pallas kernel, or a ragged all-to-all.

Each has an attribute with that op, a custom call. The executors run the function, and the
partitioned view has the op in its place.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir, passmanager

ATTRIBUTE = "pocketpod.stands_in_for"
MOSAIC_KERNEL = "tpu_custom_call"
"""The custom call that a Pallas kernel becomes when it is lowered for a real TPU."""
SKIPPED_WHEN_DRY = "pocketpod.skipped_when_dry"
_REFUSAL = "pocketpod.refusal"
DEMAND = "pocketpod.kernel_memory"


class Notes(NamedTuple):
    """What the passes need to know of a kernel. A dry run skips one that waits or is refused."""

    waits: bool = False
    """Whether the kernel needs all of its devices to run at once."""
    refusal: str = ""
    """Why the kernel must not run at all. It can still be analysed."""
    demand: str = ""
    """The kernel's `pocketpod.tpu.kernels.capacity.Demand`, as JSON."""


def out_of_line(entry: mlir.LoweringRuleEntry) -> mlir.LoweringRuleEntry:
    """Returns a copy of the lowering rule that lowers to a call of a function."""
    modes = getattr(core, "Inline", None)  # JAX 0.10.2 has a bool instead.
    never: Any = False if isinstance(entry.inline, bool) or modes is None else modes.AUTO
    return dataclasses.replace(entry, inline=never)


def mark(
    ctx: mlir.LoweringRuleContext, call: Mapping[str, ir.Attribute], notes: Notes | None = None
) -> None:
    """Marks the function that an `out_of_line` rule is lowering as the emulation of a TPU's op.

    `call` has the attributes of that op, which is a custom call.
    """
    waits, refusal, demand = notes or Notes()
    # JAX gives a primitive no function of its own if the module is for several platforms. An
    # export may lose the function later. Either would then run on the placeholders.
    is_inline = len(ctx.module_context.platforms) > 1
    if refusal and (is_inline or ctx.module_context.lowering_parameters.for_export):
        raise NotImplementedError(refusal)
    if is_inline:
        return
    attributes = ir.InsertionPoint.current.block.owner.attributes
    attributes[ATTRIBUTE] = ir.DictAttr.get(dict(call))
    if waits or refusal:
        attributes[SKIPPED_WHEN_DRY] = ir.UnitAttr.get()
    if refusal:
        attributes[_REFUSAL] = ir.StringAttr.get(refusal)
    if demand:
        attributes[DEMAND] = ir.StringAttr.get(demand)


def placeholders(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """Returns zeros as the results of a function that is never going to run."""
    return [mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]


def refusal_in(module: ir.Module) -> str:
    """Returns why one of the module's emulating functions must not run, or an empty string."""
    marked = (op.attributes for op in module.body.operations if _REFUSAL in op.attributes)
    return next((ir.StringAttr(attributes[_REFUSAL]).value for attributes in marked), "")


def is_used_in(module: ir.Module) -> bool:
    return any(ATTRIBUTE in op.attributes for op in module.body.operations)


def replace(module: ir.Module, *, marked: str) -> None:
    """Puts a TPU's op in place of each call of a function that has the attribute `marked`."""
    symbols, calls = ir.SymbolTable(module.operation), []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "func.call":
            callee = symbols[ir.FlatSymbolRefAttr(op.attributes["callee"]).value].attributes
            if marked in callee:
                calls.append((op, ir.DictAttr(callee[ATTRIBUTE])))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    with module.context:
        for call, attributes in calls:
            op = ir.Operation.create(
                "stablehlo.custom_call",
                [result.type for result in call.results],
                [*call.operands],
                {attributes[i].name: attributes[i].attr for i in range(len(attributes))},
                loc=call.location,
                ip=ir.InsertionPoint(call),
            )
            for old, new in zip(call.results, op.results, strict=True):
                old.replace_all_uses_with(new)
            call.erase()
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
