"""Reading and editing a StableHLO module, for whichever executor."""

from collections.abc import Collection
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.compat import xla

_PORTS = ("arg_attrs", "res_attrs")
_CUSTOM_CALL = "stablehlo.custom_call"
_ADVANCE = ir.WalkResult.ADVANCE


def name_of(op: ir.Operation) -> str:
    """For a custom call, its target's."""
    name: str = op.name
    if name == _CUSTOM_CALL:
        return ir.StringAttr(op.attributes["call_target_name"]).value
    return name


def names_in(module: ir.Module) -> frozenset[str]:
    """Returns the `name_of` each op in the module."""
    names = set()

    # Every compile pays for this walk, so the usual op takes no further call.
    def visit(op: ir.Operation) -> ir.WalkResult:
        name = op.name
        names.add(name_of(op) if name == _CUSTOM_CALL else name)
        return _ADVANCE

    module.operation.walk(visit)
    return frozenset(names)


def find(parent: ir.Operation, names: Collection[str]) -> list[ir.Operation]:
    """Returns the ops within `parent` whose `name_of` is among `names`."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if name_of(op) in names:
            found.append(op)
        return _ADVANCE

    parent.walk(visit)
    return found


def callee_of(op: ir.Operation, symbols: ir.SymbolTable) -> ir.Operation | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return symbols[ir.FlatSymbolRefAttr(op.attributes[key]).value].operation if key else None


def shardings_of(op: ir.Operation, name: str) -> list[Any]:
    listed = sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings
    return [sdy.TensorShardingAttr(sharding) for sharding in listed]


def has_port_attribute(module: ir.Module, name: str, *values: str) -> bool:
    """Whether a parameter or a result of main has `name`, with one of `values` if any are given."""
    main = ir.SymbolTable(module.operation)["main"].attributes
    return any(
        name in port and (not values or ir.StringAttr(port[name]).value in values)
        for key in _PORTS
        if key in main
        for port in map(ir.DictAttr, ir.ArrayAttr(main[key]))
    )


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
        for key in (key for key in _PORTS if key in main):
            main[key] = ir.ArrayAttr.get([*map(without, ir.ArrayAttr(main[key]))])
    return module


def remove_ops(module: ir.Module, names: frozenset[str]) -> None:
    """For ops that return their operand, or nothing."""
    for op in find(module.operation, names):
        for result, operand in zip(op.results, op.operands, strict=False):
            result.replace_all_uses_with(operand)
        op.erase()
