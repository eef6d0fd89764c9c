"""Sends each call of a folded program's callbacks to the host whose device makes it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compat import callbacks as host_callbacks
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compat.dry import UNCOMPUTED_CONSTANT
from pocketpod.compiler import ops
from pocketpod.compiler.locations import source_of
from pocketpod.compiler.meshes import Meshes
from pocketpod.compiler.passes.lower_runtime_asserts import AssertCallback
from pocketpod.compiler.program import Program
from pocketpod.compiler.stablehlo import callee_of, find, shardings_of
from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.tpu.kernels.machine import BEGIN_TARGET

Router = Callable[[int, int, Sequence[Any]], object]
"""Calls the callback with this index, for the device at this position, on these arguments."""


def route(router: Router, devices: int, module: ir.Module, callbacks: list[object]) -> None:
    """Edits a module that is about to be folded, and its callbacks, to send the calls to `router`.

    A folded program does not say for which device it calls. So each call gets that device's
    position as one more operand. An assertion only raises, and may do that on any host. So may a
    kernel's callbacks, which print or raise: a kernel is opaque to fold, and has no position.
    """
    meshes, routed, in_kernels = Meshes(module, devices), set(), _called_in_kernels(module)
    for op, index in _calls(module.operation):
        if index in in_kernels:
            continue
        if isinstance(callbacks[index], HostCallback):
            _add_operand(op, _pinned_position(op, meshes))
            routed.add(index)
        elif not isinstance(callbacks[index], AssertCallback):
            raise Unfoldable(f"a callback on its buffers{source_of([op])}, which spans hosts")
    for index in routed:
        callback: Any = callbacks[index]
        call = functools.partial(_call, router, index)
        callbacks[index] = dataclasses.replace(callback, function=call)


def leave_uncomputed(program: Program, local: Collection[int]) -> Program:
    """Makes a dry run skip the callbacks whose results would come from other hosts."""
    if not program.callbacks:
        return program
    module = program.copy_module()
    meshes = Meshes(module, program.options.device_count)
    with module.context:
        for op, index in _calls(module.operation):
            callback = program.callbacks[index]
            has_results = isinstance(callback, HostCallback) and callback.results
            if has_results and _pinned_position(op, meshes) not in local:
                op.attributes["call_target_name"] = ir.StringAttr.get(UNCOMPUTED_CONSTANT)
    return program.with_module(module)


def _call(router: Router, index: int, *arguments: Any) -> object:
    return router(index, int(arguments[-1]), arguments[:-1])


def _called_in_kernels(module: ir.Module) -> set[int]:
    symbols, starts = ir.SymbolTable(module.operation), find(module.operation, [BEGIN_TARGET])
    scopes: list[Any] = [start.parent for start in starts]
    for scope in scopes:
        callees = {callee_of(call, symbols) for call in find(scope, ["func.call"])}
        scopes += callees.difference(scopes)
    return {index for scope in scopes for _, index in _calls(scope)}


def _calls(parent: ir.Operation) -> Iterator[tuple[ir.Operation, int]]:
    for op in find(parent, host_callbacks.TARGETS):
        if (index := host_callbacks.callback_index(op)) is not None:
            yield op, index


def _pinned_position(op: ir.Operation, meshes: Meshes) -> int | None:
    """Returns the one device that makes a call outside a shard_map, or None if each makes it."""
    pinned = shardings_of(op, "sdy.sharding") if "sdy.sharding" in op.attributes else ()
    if pinned and (mesh := meshes.mesh(pinned[0].mesh_or_ref)).is_one_device:
        return int(mesh.devices[0])
    return None


def _add_operand(op: ir.Operation, position: int | None) -> None:
    attributes = {
        each.name: each.attr for each in map(op.attributes.__getitem__, range(len(op.attributes)))
    }
    if "operand_layouts" in attributes:
        scalar = ir.Attribute.parse("dense<> : tensor<0xindex>")
        layouts = ir.ArrayAttr(attributes["operand_layouts"])
        attributes["operand_layouts"] = ir.ArrayAttr.get([*layouts, scalar])
    with ops.before(op):
        operand = stablehlo.partition_id() if position is None else ops.constant(position)
        types = [result.type for result in op.results]
        wider = ir.Operation.create(op.name, types, [*op.operands, operand], attributes)
    for old, new in zip(op.results, wider.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()
