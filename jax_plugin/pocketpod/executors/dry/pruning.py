"""Removes from a module everything that is not needed.

Blocks are visited backwards, so that no value is erased while it still has uses.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.compiler.stablehlo import inputs_of, shardings_of, terminator_of
from pocketpod.executors.dry import flow
from pocketpod.executors.dry.flow import Dataflow, Node


def prune(
    dataflow: Dataflow, wanted: Iterable[int], *, with_effects: bool
) -> tuple[list[int], list[int]]:
    """Cuts main down to the `wanted` results that are computable, and to what those need.

    Returns the indices of the parameters and of the results that are left.
    """
    results = sorted({*wanted} & {*dataflow.computable()})
    main, needed = dataflow.main, dataflow.needed(results, with_effects=with_effects)
    body = main.regions[0].blocks[0]
    parameters = _needed_indices(body.arguments, needed)
    _prune_block(body, needed, parameters, results)
    inputs = [argument.type for argument in body.arguments]
    outputs = [value.type for value in terminator_of(body).operands]
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
    for name, kept in (("arg_attrs", parameters), ("res_attrs", results)):
        if name in main.attributes:
            listed = ir.ArrayAttr(main.attributes[name])
            main.attributes[name] = ir.ArrayAttr.get([listed[i] for i in kept])
    return parameters, results


def _prune_block(
    block: ir.Block, needed: set[Node], arguments: Sequence[int], results: Sequence[int]
) -> None:
    *ops, terminator = [view.operation for view in block.operations]
    _replace(terminator, results, [])
    for op in reversed(ops):
        if op not in needed:
            _erase(op)
        elif op.name in (flow.WHILE, flow.SHARD_MAP, flow.BARRIER, *flow.BRANCHES):
            _narrow(op, needed)
    for i in sorted({*range(len(block.arguments))} - {*arguments}, reverse=True):
        block.erase_argument(i)


def _erase(op: ir.Operation) -> None:
    for token in filter(flow.is_token, op.results):
        earlier = list(filter(flow.is_token, inputs_of(op)))
        later = ir.Operation.create(
            "stablehlo.after_all", [token.type], earlier, ip=ir.InsertionPoint(op)
        )
        token.replace_all_uses_with(earlier[0] if len(earlier) == 1 else later.result)
    op.erase()


def _narrow(op: ir.Operation, needed: set[Node]) -> None:
    """Drops the unneeded operands and results of a loop, a branch, a shard_map or a barrier."""
    blocks = [region.blocks[0] for region in op.regions]
    operands = results = _needed_indices(op.results, needed)
    if op.name == flow.WHILE:
        _prune_block(blocks[0], needed, results, [0])
        _prune_block(blocks[1], needed, results, results)
    elif op.name == flow.SHARD_MAP:
        operands = _needed_indices(blocks[0].arguments, needed)
        _prune_block(blocks[0], needed, operands, results)
        for name, kept in (("in_shardings", operands), ("out_shardings", results)):
            listed = shardings_of(op, name)
            op.attributes[name] = sdy.TensorShardingPerValueAttr.get([listed[i] for i in kept])
    elif op.name in flow.BRANCHES:
        operands = [0]
        for block in blocks:
            _prune_block(block, needed, [], results)
    _replace(op, operands, results)


def _replace(op: ir.Operation, operands: Sequence[int], results: Sequence[int]) -> None:
    attributes = (op.attributes[i] for i in range(len(op.attributes)))
    narrower = ir.Operation.create(
        op.name,
        [op.results[i].type for i in results],
        [op.operands[i] for i in operands],
        {each.name: each.attr for each in attributes if each.name != "sdy.sharding"},
        regions=len(op.regions),
        loc=op.location,
        ip=ir.InsertionPoint(op),
    )
    for old, new in zip(op.regions, narrower.regions, strict=True):
        old.blocks[0].append_to(new)
    for i, result in zip(results, narrower.results, strict=True):
        op.results[i].replace_all_uses_with(result)
    op.erase()


def _needed_indices(values: Any, needed: set[Node]) -> list[int]:
    return [i for i, value in enumerate(values) if value in needed]
