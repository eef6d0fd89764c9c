"""Rewrites a module's sharding groups as xla_plugin/sharding/ decides."""

import dataclasses
import warnings
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from pocketpod import _native
from pocketpod.analysis.findings import Finding
from pocketpod.compiler import locations
from pocketpod.compiler.program import Program
from pocketpod.compiler.stablehlo import terminator_of
from pocketpod.errors import ShardingGroupWarning, error

_EMPTY_MESH = "pocketpod_empty_mesh"


def lower_sharding_groups(program: Program) -> Program:
    """Lowers the groups. Warns of likely mistakes, and raises for groups that XLA would refuse."""
    if program.op_names.isdisjoint(("sdy.sharding_group", "Sharding")):
        return program
    module = program.copy_module()
    found = [*program.findings]
    for message, line in _lower(module, program.options.partitions):
        warnings.warn_explicit(message, ShardingGroupWarning, *(line or ("<unknown>", 0)))
        source = f"{line[0]}:{line[1]}" if line else ""
        found.append(Finding("sharding-group", message, source, subject=message))
    return dataclasses.replace(program, module=module, findings=found)


def _lower(module: ir.Module, devices: int) -> list[tuple[str, tuple[str, int] | None]]:
    """Lowers the groups in place, and returns each warning with its file and line."""
    from pocketpod.compiler.groups import group_ops, reader  # Most processes never need these.

    with module.context, ir.Location.unknown():
        groups = reader.read(module, devices)
        try:
            numbers, copied, messages = _native.lower_groups(groups)
        except ValueError as cause:
            raise error("INVALID_ARGUMENT", str(cause)) from None
        for member, number in zip(groups.members, numbers, strict=True):
            group_ops.set_group(member.op, number)
        if any(groups.members[i].is_region_argument for i in copied):
            with ir.InsertionPoint.at_block_begin(module.body):
                sdy.mesh(_EMPTY_MESH, sdy.MeshAttr.get([]))
        for i in copied:
            member = groups.members[i]
            (_copy_operand if member.is_region_argument else _copy_result)(member.op)
        return [(text, locations.line_of(groups.members[i].op.location)) for text, i in messages]


def _copy_result(member: Any) -> None:
    returning = terminator_of(member.parent.regions[0].blocks[0])
    with ir.InsertionPoint(returning), member.location:
        returning.operands[0] = stablehlo.optimization_barrier([member.result])


def _copy_operand(member: Any) -> None:
    value = member.operands[0]
    dimensions = [sdy.DimensionShardingAttr.get([], is_closed=False)] * value.type.rank
    sharding = sdy.TensorShardingAttr.get(ir.FlatSymbolRefAttr.get(_EMPTY_MESH), dimensions)
    with ir.InsertionPoint(member), member.location:
        member.operands[0] = sdy.sharding_constraint(value, sharding)
