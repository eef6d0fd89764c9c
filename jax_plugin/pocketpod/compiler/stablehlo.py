"""Helpers that read and edit a StableHLO module."""

import collections
from collections.abc import Callable, Collection
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

_SIGNATURE_KEYS = ("arg_attrs", "res_attrs")
LAYOUT = "mhlo.layout_mode"
HOST_WORK = "pocketpod.host_work"
"""The entry in `names_in` of a module in which some op `is_on_the_host`."""
_FRONTEND_ATTRIBUTES, _COMPUTE_TYPE = "mhlo.frontend_attributes", "_xla_compute_type"
_CUSTOM_CALL = "stablehlo.custom_call"
_ADVANCE = ir.WalkResult.ADVANCE


def name_of(op: ir.Operation) -> str:
    """Returns the op's name, or for a custom call the name of its target."""
    name: str = op.name
    if name == _CUSTOM_CALL:
        return ir.StringAttr(op.attributes["call_target_name"]).value
    return name


def is_on_the_host(op: ir.Operation) -> bool:
    """Returns whether the op is marked as being under `compute_on("device_host")`."""
    if _FRONTEND_ATTRIBUTES not in op.attributes:
        return False
    attributes: Any = op.attributes[_FRONTEND_ATTRIBUTES]
    return _COMPUTE_TYPE in attributes and attributes[_COMPUTE_TYPE].value == "host"


def names_in(module: ir.Module) -> frozenset[str]:
    """Returns the `name_of` each op in the module, and `HOST_WORK` if the host runs any."""
    names = set()

    # Every compile pays for this walk, so the usual op takes no further call.
    def visit(op: ir.Operation) -> ir.WalkResult:
        name = op.name
        names.add(name_of(op) if name == _CUSTOM_CALL else name)
        if _FRONTEND_ATTRIBUTES in op.attributes and is_on_the_host(op):
            names.add(HOST_WORK)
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


def terminator_of(block: ir.Block) -> Any:
    """Returns the block's last op, whose operands are the values that the block returns."""
    operations = block.operations
    return operations[len(operations) - 1].operation


def callers(module: ir.Module) -> dict[ir.Operation | None, list[ir.Operation]]:
    """Maps each function to its calls, and to an empty list if it has none."""
    symbols, found = ir.SymbolTable(module.operation), collections.defaultdict(list)
    for call in find(module.operation, ("func.call", "stablehlo.composite")):
        found[callee_of(call, symbols)].append(call)
    return found


def callee_of(op: ir.Operation, symbols: ir.SymbolTable) -> ir.Operation | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return symbols[ir.FlatSymbolRefAttr(op.attributes[key]).value].operation if key else None


def inline(call: ir.Operation, symbols: ir.SymbolTable) -> list[ir.Operation]:
    """Inlines a call and returns the new ops. jaxlib's `inline` pass leaves calls alone."""
    callee: Any = callee_of(call, symbols)
    copy = callee.clone(ir.InsertionPoint(call)).operation
    body = copy.regions[0].blocks[0]
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, terminator = [view.operation for view in body.operations]
    for op in ops:
        op.move_before(call)
    for result, returned in zip(call.results, terminator.operands, strict=True):
        result.replace_all_uses_with(returned)
    copy.erase()
    call.erase()
    return ops


def inputs_of(op: ir.Operation) -> list[Any]:
    """Returns the op's operands, and the values that its regions use from outside."""
    inputs = list(op.operands)
    for block in (block for region in op.regions for block in region):
        own: set[Any] = set(block.arguments)
        for view in block.operations:
            inputs.extend(value for value in inputs_of(view.operation) if value not in own)
            own.update(view.operation.results)
    return inputs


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


def strings_by_position(module: ir.Module, name: str) -> tuple[dict[int, str], dict[int, str]]:
    """Returns the strings that main's parameters, and its results, have for `name`."""
    main = ir.SymbolTable(module.operation)["main"].attributes

    def strings(key: str) -> dict[int, str]:
        listed = enumerate(map(ir.DictAttr, ir.ArrayAttr(main[key]) if key in main else ()))
        return {i: ir.StringAttr(each[name]).value for i, each in listed if name in each}

    return strings("arg_attrs"), strings("res_attrs")


def remove_signature_attribute(module: ir.Module, name: str, values: Collection[str]) -> None:
    """Takes `name` off those of main's parameters and results that have one of `values` for it."""

    def remove(_: int, entries: dict[str, ir.Attribute]) -> None:
        if name in entries and ir.StringAttr(entries[name]).value in values:
            del entries[name]

    _edit_signature(module, _SIGNATURE_KEYS, remove)


def remove_parameter_attribute(module: ir.Module, name: str, positions: Collection[int]) -> None:
    """Takes `name` off main's parameters at these positions."""

    def remove(position: int, entries: dict[str, ir.Attribute]) -> None:
        if position in positions:
            entries.pop(name, None)

    _edit_signature(module, ["arg_attrs"], remove)


def rename_signature_attribute(module: ir.Module, name: str, new_name: str) -> None:
    def rename(_: int, entries: dict[str, ir.Attribute]) -> None:
        if name in entries:
            entries[new_name] = entries.pop(name)

    _edit_signature(module, _SIGNATURE_KEYS, rename)


def _edit_signature(
    module: ir.Module, keys: Collection[str], edit: Callable[[int, dict[str, ir.Attribute]], None]
) -> None:
    """Lets `edit` change the attributes at each position of main's lists that `keys` name."""
    main = ir.SymbolTable(module.operation)["main"].attributes

    def edited(position: int, attributes: ir.Attribute) -> ir.DictAttr:
        named = ir.DictAttr(attributes)
        entries = {named[i].name: named[i].attr for i in range(len(named))}
        edit(position, entries)
        return ir.DictAttr.get(entries)

    with module.context:
        for key in (key for key in keys if key in main):
            main[key] = ir.ArrayAttr.get([edited(*x) for x in enumerate(ir.ArrayAttr(main[key]))])


def remove_ops(module: ir.Module, names: Collection[str]) -> None:
    """Erases the ops with these names, and uses each one's operands in place of its results."""
    for op in find(module.operation, names):
        for result, operand in zip(op.results, op.operands, strict=False):
            result.replace_all_uses_with(operand)
        op.erase()
