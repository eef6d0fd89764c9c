"""Helpers that read and edit a StableHLO module."""

from collections.abc import Collection
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

_SIGNATURE_KEYS = ("arg_attrs", "res_attrs")
LAYOUT = "mhlo.layout_mode"
_CUSTOM_CALL = "stablehlo.custom_call"
_ADVANCE = ir.WalkResult.ADVANCE


def name_of(op: ir.Operation) -> str:
    """Returns the op's name, or for a custom call the name of its target."""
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


def signature_attributes(module: ir.Module, name: str) -> list[ir.Attribute]:
    """Returns the values that main's parameters and results have for the attribute `name`."""
    main = ir.SymbolTable(module.operation)["main"].attributes
    listed = (ir.ArrayAttr(main[key]) for key in _SIGNATURE_KEYS if key in main)
    return [each[name] for array in listed for each in map(ir.DictAttr, array) if name in each]


def signature_strings(module: ir.Module, name: str) -> set[str]:
    """Returns the `signature_attributes` of an attribute whose values are strings."""
    return {ir.StringAttr(each).value for each in signature_attributes(module, name)}


def remove_signature_attribute(module: ir.Module, name: str, values: Collection[str]) -> None:
    """Takes `name` off those of main's parameters and results that have one of `values` for it."""
    main = ir.SymbolTable(module.operation)["main"].attributes

    def without(attributes: ir.Attribute) -> ir.DictAttr:
        named = ir.DictAttr(attributes)
        entries = {named[i].name: named[i].attr for i in range(len(named))}
        if name in entries and ir.StringAttr(entries[name]).value in values:
            del entries[name]
        return ir.DictAttr.get(entries)

    with module.context:
        for key in (key for key in _SIGNATURE_KEYS if key in main):
            main[key] = ir.ArrayAttr.get([*map(without, ir.ArrayAttr(main[key]))])


def remove_ops(module: ir.Module, names: Collection[str]) -> None:
    """Erases the ops with these names, and uses each one's operands in place of its results."""
    for op in find(module.operation, names):
        for result, operand in zip(op.results, op.operands, strict=False):
            result.replace_all_uses_with(operand)
        op.erase()
