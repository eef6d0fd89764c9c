"""Reading and editing a StableHLO module, for whichever executor."""

from jax.extend.mlir import ir


def name_of(op: ir.Operation) -> str:
    """For a custom call, its target's."""
    if op.name == "stablehlo.custom_call":
        return ir.StringAttr(op.attributes["call_target_name"]).value
    return str(op.name)


def remove_ops(module: ir.Module, names: frozenset[str]) -> None:
    """For ops that return their operand, or nothing."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if name_of(op) in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in found:
        for result, operand in zip(op.results, op.operands, strict=False):
            result.replace_all_uses_with(operand)
        op.erase()
