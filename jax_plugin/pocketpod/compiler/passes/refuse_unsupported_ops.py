"""Holds a program against `pocketpod.tpu.unsupported`, the table of what a TPU cannot compile."""

import dataclasses
from collections.abc import Iterator

from jax.extend.mlir import ir

from pocketpod.analysis.findings import Finding
from pocketpod.compat import xla
from pocketpod.compiler import locations, stablehlo
from pocketpod.compiler.device_paths import DevicePaths
from pocketpod.compiler.program import Program
from pocketpod.errors import error
from pocketpod.tpu import unsupported
from pocketpod.tpu.unsupported import Unsupported

_ROWS_BY_OP = {
    f"stablehlo.{name}": [row for row in unsupported.TABLE if name in row.ops.split()]
    for each in unsupported.TABLE
    for name in each.ops.split()
}


def refuse_unsupported_ops(program: Program) -> Program:
    """Raises for what is known to fail, and adds a finding for what probably does."""
    if not program.poses_as_tpu:
        return program
    found = []
    for row, path in _problems(program):
        source = locations.line_in(path) or xla.user_source()
        if row.code:
            place = f"{program.name} has that{source and f' at {source}'}"
            raise error(row.code, f"{row.problem}. {place}. {row.way_out}")
        message = f"{row.problem} (see {row.source}). {row.way_out}"
        found.append(Finding("tpu-unsupported", message, source, subject=f"{row.problem} {source}"))
    return dataclasses.replace(program, findings=[*program.findings, *found]) if found else program


def _problems(program: Program) -> Iterator[tuple[Unsupported, list[ir.Operation]]]:
    """Yields each row that an op on the device matches, with the calls to that op and the op."""
    module, matched = program.module, []

    def visit(op: ir.Operation) -> ir.WalkResult:
        for row in _ROWS_BY_OP.get(op.name, ()):
            if row.matches(op.opview):
                matched.append((row, op))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    paths = DevicePaths(module)
    yield from ((row, path) for row, op in matched if (path := paths.to(op)))
    main = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
    returned = stablehlo.terminator_of(main).operands
    for value in filter(unsupported.is_complex128, (*main.arguments, *returned)):
        yield unsupported.COMPLEX128, [use.owner.operation for use in value.uses]
