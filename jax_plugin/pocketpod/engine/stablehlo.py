"""Reading and editing a StableHLO module, for whichever executor."""

from jax.extend.mlir import ir

from pocketpod.compat import xla


def name_of(op: ir.Operation) -> str:
    """For a custom call, its target's."""
    if op.name == "stablehlo.custom_call":
        return ir.StringAttr(op.attributes["call_target_name"]).value
    return str(op.name)


def without_port_attribute(module: ir.Module, name: str, *values: str) -> ir.Module:
    """A copy in which none of main's parameters and results has one of these values for `name`."""
    module = xla.copy_module(module)
    main = ir.SymbolTable(module.operation)["main"].attributes

    def without(port: ir.Attribute) -> ir.DictAttr:
        named = ir.DictAttr(port)
        entries = {named[i].name: named[i].attr for i in range(len(named))}
        if name in entries and ir.StringAttr(entries[name]).value in values:
            del entries[name]
        return ir.DictAttr.get(entries)

    with module.context:
        for key in (key for key in ("arg_attrs", "res_attrs") if key in main):
            main[key] = ir.ArrayAttr.get([*map(without, ir.ArrayAttr(main[key]))])
    return module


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
