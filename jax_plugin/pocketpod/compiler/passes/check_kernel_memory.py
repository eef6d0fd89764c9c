"""Holds each Pallas kernel to the chip's VMEM and SMEM, and to its own limit on VMEM.

This waits for the compile, as on a TPU, because only then are the `compiler_options` known.
"""

import dataclasses
from collections.abc import Iterator

from jax.extend.mlir import ir

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.analysis.findings import Finding
from pocketpod.compat import emulation, xla
from pocketpod.compiler import locations, stablehlo
from pocketpod.compiler.program import Program
from pocketpod.errors import error
from pocketpod.tpu.kernels import capacity
from pocketpod.tpu.kernels.capacity import Budget, Demand

_TIGHT_FRACTION = 0.8
_LISTED = 12


def check_kernel_memory(program: Program) -> Program:
    if not (program.poses_as_tpu and program.has_emulated_ops):
        return program
    found = []
    for demand, source in _kernels(program.module):
        kernel = f"The Pallas kernel {demand.kernel!r}"
        budgets = capacity.budgets(demand, program.pod.chip, program.options.tpu_flags)
        if program.is_loaded:  # A flag may have raised the limit when it was compiled.
            budgets = [each for each in budgets if each.bytes <= each.limit]
        if full := next((each for each in budgets if each.bytes > each.limit), None):
            message = f"{kernel}{source and f' at {source}'} {_use_of(full)}.\n{_table(full)}"
            heading = f"Ran out of memory in memory space {full.memory.lower()}."
            raise error("RESOURCE_EXHAUSTED", f"{heading} {message}\n{_way_out(full)}")
        for budget in (each for each in reversed(budgets) if each.memory == capacity.VMEM):
            if budget.bytes >= _TIGHT_FRACTION * budget.limit:
                message = (
                    f"{kernel} {_use_of(budget)}. Mosaic needs more than that for intermediate "
                    f"values, so it may not compile. {_way_out(budget)}"
                )
                subject = f"{demand.kernel} {source}"
                found.append(Finding("vmem-tight", message, source, budget.bytes, subject))
                break
    return dataclasses.replace(program, findings=[*program.findings, *found]) if found else program


def _kernels(module: ir.Module) -> Iterator[tuple[Demand, str]]:
    """Yields what each kernel needs, with the line of its first call."""
    symbols, seen = ir.SymbolTable(module.operation), set()
    for call in stablehlo.find(module.operation, ["func.call"]):
        callee = stablehlo.callee_of(call, symbols)
        if callee and callee not in seen and emulation.DEMAND in callee.attributes:
            seen.add(callee)
            demand = Demand.from_json(ir.StringAttr(callee.attributes[emulation.DEMAND]).value)
            yield demand, locations.line_in([call]) or xla.user_source()


def _use_of(budget: Budget) -> str:
    return (
        f"needs at least {format_bytes(budget.bytes)} of {budget.memory}, and its limit is "
        f"{format_bytes(budget.limit)}, which is {budget.origin}"
    )


def _table(budget: Budget) -> str:
    ordered = sorted(budget.allocations, key=lambda each: -each.bytes)
    rows = [
        (
            format_bytes(each.bytes),
            text.array_type(each.element_type, each.shape),
            each.name,
            each.role + (f", {each.copies} buffers" if each.copies > 1 else ""),
        )
        for each in ordered[:_LISTED]
    ]
    if rest := ordered[_LISTED:]:
        rows.append((format_bytes(sum(each.bytes for each in rest)), "", f"{len(rest)} more", ""))
    return text.columns(rows, numbers=[0])


def _way_out(budget: Budget) -> str:
    if budget.memory == capacity.SMEM:
        return "Pass fewer scalars, or leave them in HBM and copy in a part at a time."
    if not budget.can_be_raised:
        return "Use smaller blocks."
    return "Use smaller blocks, or raise the limit with pltpu.CompilerParams(vmem_limit_bytes=...)."
