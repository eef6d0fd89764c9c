"""Rewrites a module for many devices, in place, as one for a single device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir, passmanager

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.compiler.stablehlo import remove_ops
from pocketpod.executors.fold import (
    foldability,
    hoisting,
    interleaving,
    pending_sums,
    replication_analysis,
)
from pocketpod.executors.fold.emitter import Emitter
from pocketpod.executors.fold.errors import NeedsPartitioning
from pocketpod.executors.fold.exchanges import AllSlice, untile
from pocketpod.executors.fold.graph import Block
from pocketpod.executors.fold.pending_slices import PendingSlices, sum_tiles_with_psums
from pocketpod.executors.fold.per_device import PerDeviceValue
from pocketpod.executors.fold.reader import Reader
from pocketpod.executors.fold.tiling import Tiling

_SHARDINGS = ("mhlo.sharding", "sdy.sharding", "sdy.sharding_rule")
# These attributes hold HLO's layouts, which would contradict a batched op's shape. Only a custom
# call needs them.
_LAYOUTS = ("result_layout", "xla_shape")


def fold_global(module: ir.Module, devices: int, batch_limit: int, callbacks: list[object]) -> None:
    """Folds a module of global arrays, as JAX wrote it. Only its shard_maps have to change."""
    has_shard_maps = foldability.outermost_shard_maps(module, devices)
    _strip_hints(module)
    if not has_shard_maps:
        return
    main = ir.SymbolTable(module.operation)["main"].operation
    reader = Reader(module, devices)
    block = reader.read_global_function(main)
    sum_tiles_with_psums(block)
    replication_analysis.infer(block, devices)
    if not all(declared.refines(var.classes) for var, declared in reader.declared_classes):
        raise NeedsPartitioning
    _hoist_exchanges(main, block, devices, batch_limit)
    interleaving.choose(block)

    def emit(*arguments: Value) -> list[Value]:
        leaves = [*map(PerDeviceValue, arguments)]
        return [x.at(0) for x in Emitter(devices, batch_limit, callbacks).block(block, leaves)]

    _replace(main, [var.type for var in block.arguments], emit)


def fold_partitioned(
    module: ir.Module,
    devices: int,
    batch_limit: int,
    parameters: Sequence[Tiling],
    results: Sequence[Tiling],
    callbacks: list[object],
) -> list[Tiling]:
    """Folds the per-device module that XLA's partitioner has made.

    Returns the results' tilings: those that `results` asks for, or stacks where replicas may
    differ.
    """
    _strip_hints(module)
    main = ir.SymbolTable(module.operation)["main"].operation
    block = Reader(module, devices).read_function(main)
    for var, tiling in zip(block.arguments, parameters, strict=True):
        var.classes = tiling.classes
    replication_analysis.infer(block, devices)
    _hoist_exchanges(main, block, devices, batch_limit)
    interleaving.choose(block)
    result_tilings = [
        asked if asked.classes.refines(var.classes) else Tiling.stack(var.classes, len(var.dims))
        for var, asked in zip(block.results, results, strict=True)
    ]

    def emit(*arguments: Value) -> list[Value]:
        shards = [*map(_to_shards, arguments, parameters)]
        values = Emitter(devices, batch_limit, callbacks).block(block, shards)
        return [*map(_to_global, values, result_tilings)]

    types = [
        var.type if var.is_token else ops.tensor(tiling.global_dims(var.dims), var.element)
        for var, tiling in zip(block.arguments, parameters, strict=True)
    ]
    _replace(main, types, emit)
    return result_tilings


def finish(module: ir.Module, aliases: dict[int, int]) -> None:
    """Prepares a folded module for XLA:CPU. `aliases` maps donated parameters to their results."""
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
    arg_attrs: list[dict[str, ir.Attribute]] = [{} for _ in inputs]
    for i, result in aliases.items():
        if inputs[i] == results[result]:
            arg_attrs[i]["tf.aliasing_output"] = ir.IntegerAttr.get(ops.integer(32), result)
        else:
            arg_attrs[i]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(attrs) for attrs in arg_attrs])
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _hoist_exchanges(main: ir.Operation, block: Block, devices: int, batch_limit: int) -> None:
    """Slices move first, since sums can move only past factors that are known to be replicated."""

    def hoist(rule: hoisting.Rule[Any]) -> None:
        if hoisting.hoist(main, block, rule, devices, batch_limit):
            replication_analysis.infer(block, devices)

    hoist(PendingSlices())
    for rule in pending_sums.prepare(block, batch_limit):
        hoist(rule)


def _replace(main: ir.Operation, types: list[ir.Type], emit: Callable[..., list[Value]]) -> None:
    """Replaces `main` by a function with parameters of `types`, whose body `emit` writes."""
    with ops.before(main):
        function = ir.Operation.create("func.func", regions=1)
    body = function.regions[0].blocks.append(*types)
    with ir.InsertionPoint(body):
        results = emit(*body.arguments)
        ir.Operation.create("func.return", [], results)
    main.erase()
    signature = ir.FunctionType.get(types, [result.type for result in results])
    function.attributes["sym_name"] = ir.StringAttr.get("main")
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _strip_hints(module: ir.Module) -> None:
    def visit(op: ir.Operation) -> ir.WalkResult:
        if len(op.attributes):
            _remove(op, _SHARDINGS if op.name == "stablehlo.custom_call" else _SHARDINGS + _LAYOUTS)
        return ir.WalkResult.ADVANCE

    remove_ops(module, foldability.HINTS)
    module.operation.walk(visit)


def _names(attributes: Value) -> list[str]:
    return [attributes[i].name for i in range(len(attributes))]


def _remove(op: ir.Operation, names: Sequence[str]) -> None:
    attributes = op.attributes
    for name in names:
        if name in attributes:
            del attributes[name]


def _to_shards(array: Value, tiling: Tiling) -> PerDeviceValue:
    if tiling.is_stack:
        return PerDeviceValue(array, tiling.tiles)
    everywhere = ReplicaClasses.replicated(len(tiling.tiles))
    return AllSlice(tiling.tiles, tiling.grid).apply(PerDeviceValue(array), everywhere)


def _to_global(value: PerDeviceValue, tiling: Tiling) -> Value:
    holders = np.unique(tiling.tiles, return_index=True)[1]
    if len(holders) == 1:
        return value.at(0)
    if tiling.is_stack:
        return value.at(holders)
    array = untile(value.at(holders[None]), tiling.grid)
    return ops.reshape(array, tiling.global_dims(value.dims))
