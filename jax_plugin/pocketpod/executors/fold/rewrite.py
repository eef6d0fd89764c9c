"""Rewrites a module for many devices, in place, as one for a single device."""

from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir, passmanager

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.compiler.stablehlo import remove_ops
from pocketpod.executors.fold import ops, survey, variance
from pocketpod.executors.fold.emitter import Emitter
from pocketpod.executors.fold.errors import NoGlobalView
from pocketpod.executors.fold.exchanges import Split, untile
from pocketpod.executors.fold.graph import Var
from pocketpod.executors.fold.ops import Value
from pocketpod.executors.fold.per_device import PerDeviceValue
from pocketpod.executors.fold.reader import Reader
from pocketpod.executors.fold.tiling import Tiling

_SHARDINGS = ("mhlo.sharding", "sdy.sharding", "sdy.sharding_rule")
# HLO's layouts, which a custom call needs and which would contradict a batched op's shape.
_LAYOUTS = ("result_layout", "xla_shape")


def fold_global(module: ir.Module, devices: int, batch_limit: int, callbacks: list[object]) -> None:
    """For a module as JAX wrote it. Only its shard_maps have to change."""
    shard_maps = survey.outermost_shard_maps(module, devices)
    _strip_hints(module)
    reader = Reader(module, devices)
    blocks = [reader.read_shard_map(op) for op in shard_maps]
    for block in blocks:
        variance.infer(block, devices, batch_limit)
    if not all(promised.refines(var.slots) for var, promised in reader.promises):
        raise NoGlobalView

    for op, block in zip(shard_maps, blocks, strict=True):
        with ops.before(op):
            results = Emitter(devices, batch_limit, callbacks).block(
                block, [*map(PerDeviceValue, op.operands)]
            )
            for old, new in zip(op.results, results, strict=True):
                old.replace_all_uses_with(new.at(0))
    for op in shard_maps:
        op.erase()


def fold_partitioned(
    module: ir.Module,
    devices: int,
    batch_limit: int,
    parameters: Sequence[Tiling],
    results: Sequence[Tiling],
    callbacks: list[object],
) -> list[Tiling]:
    """For the module that XLA made for each device.

    Gives the results' placements: those asked for, or stacks where replicas may differ.
    """
    _strip_hints(module)
    main = ir.SymbolTable(module.operation)["main"].operation
    block = Reader(module, devices).read_function(main)
    for var, placement in zip(block.arguments, parameters, strict=True):
        var.slots = placement.slots
    variance.infer(block, devices, batch_limit)
    placed = [
        asked if asked.slots.refines(var.slots) else Tiling.stack(var.slots, len(var.dims))
        for var, asked in zip(block.results, results, strict=True)
    ]

    def whole_types(variables: Sequence[Var], placements: Sequence[Tiling]) -> list[ir.Type]:
        return [
            var.type if var.is_token else ops.tensor(placement.whole(var.dims), var.element)
            for var, placement in zip(variables, placements, strict=True)
        ]

    types = whole_types(block.arguments, parameters), whole_types(block.results, placed)
    signature = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
    }
    with ops.before(main):
        function = ir.Operation.create("func.func", attributes=signature, regions=1)
    body = function.regions[0].blocks.append(*types[0])
    with ir.InsertionPoint(body):
        pieces = [*map(_cut, body.arguments, parameters)]
        spreads = Emitter(devices, batch_limit, callbacks).block(block, pieces)
        ir.Operation.create("func.return", [], [*map(_assemble, spreads, placed)])
    main.erase()
    return placed


def finish(module: ir.Module, aliases: dict[int, int]) -> None:
    """`aliases` has the donated parameters, each with the result that is to take its memory."""
    attributes = module.operation.attributes
    for name in [name for name in _names(attributes) if name != "sym_name"]:
        del attributes[name]
    for view in list(module.body.operations):
        if view.operation.name == "sdy.mesh":
            view.operation.erase()
        else:
            _remove(view.operation, ("arg_attrs", "res_attrs"))

    main = ir.SymbolTable(module.operation)["main"].operation
    signature = ir.FunctionType(ir.TypeAttr(main.attributes["function_type"]).value)
    inputs, results = signature.inputs, signature.results
    ports: list[dict[str, ir.Attribute]] = [{} for _ in inputs]
    for i, result in aliases.items():
        if inputs[i] == results[result]:
            ports[i]["tf.aliasing_output"] = ir.IntegerAttr.get(ops.integer(32), result)
        else:
            ports[i]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(port) for port in ports])
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _strip_hints(module: ir.Module) -> None:
    def visit(op: ir.Operation) -> ir.WalkResult:
        if len(op.attributes):
            _remove(op, _SHARDINGS if op.name == "stablehlo.custom_call" else _SHARDINGS + _LAYOUTS)
        return ir.WalkResult.ADVANCE

    remove_ops(module, survey.HINTS)
    module.operation.walk(visit)


def _names(attributes: Value) -> list[str]:
    return [attributes[i].name for i in range(len(attributes))]


def _remove(op: ir.Operation, names: Sequence[str]) -> None:
    attributes = op.attributes
    for name in names:
        if name in attributes:
            del attributes[name]


def _cut(whole: Value, placement: Tiling) -> PerDeviceValue:
    if placement.is_stack:
        return PerDeviceValue(whole, placement.tiles)
    everywhere = ReplicaClasses.one(len(placement.tiles))
    return Split(placement.tiles, placement.grid).apply(PerDeviceValue(whole), everywhere)


def _assemble(spread: PerDeviceValue, placement: Tiling) -> Value:
    holders = np.unique(placement.tiles, return_index=True)[1]
    if len(holders) == 1:
        return spread.at(0)
    if placement.is_stack:
        return spread.at(holders)
    whole = untile(spread.at(holders[None]), placement.grid)
    return ops.reshape(whole, placement.whole(spread.dims))
