"""Turns the assertions of `pocketpod.compat.runtime_asserts` into callbacks that raise."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.mlir import ir

from pocketpod.compat import callbacks, emulation, runtime_asserts
from pocketpod.compiler import locations, stablehlo
from pocketpod.compiler.program import Program


class RuntimeAssertError(Exception):
    """An assertion has found a mistake in the user's program. The message needs no traceback."""


class AssertCallback(callbacks.HostCallback):
    """A callback that the engine makes from the module alone, so it needs no saving."""


def lower_runtime_asserts(program: Program) -> Program:
    if "stablehlo.composite" not in program.op_names or not _asserts_in(program.module.operation):
        return program
    module, made = program.copy_module(), [*program.callbacks]
    with module.context:
        for op, site in _with_sites(module):
            attributes = ir.DictAttr(op.attributes["composite_attributes"])
            subject, texts = (ir.StringAttr(attributes[k]).value for k in ("subject", "messages"))
            heading = subject + locations.source_of([site])
            results = [_struct_of(each.type) for each in op.results]
            # An assertion whose results are used is kept for their sake, and only for that.
            is_used = any(True for each in op.results for _ in each.uses)
            with ir.InsertionPoint(op), op.location:
                call = callbacks.emit_call(len(made), [*op.operands], has_side_effect=not is_used)
            for old, new in zip(op.results, call.results, strict=True):
                old.replace_all_uses_with(new)
            op.erase()
            fail = functools.partial(_fail, heading, *json.loads(texts))
            made.append(AssertCallback(fail, results, has_token=False))
    return dataclasses.replace(program, module=module, callbacks=made)


def _struct_of(integers: Any) -> jax.ShapeDtypeStruct:
    element = integers.element_type
    return jax.ShapeDtypeStruct(integers.shape, f"{'u' * element.is_unsigned}int{element.width}")


def _asserts_in(parent: ir.Operation) -> list[ir.Operation]:
    composites = stablehlo.find(parent, ["stablehlo.composite"])
    return [
        op
        for op in composites
        if ir.StringAttr(op.attributes["name"]).value == runtime_asserts.COMPOSITE
    ]


def _with_sites(module: ir.Module) -> list[tuple[ir.Operation, ir.Operation]]:
    """Returns each assertion with the op that has the user's line.

    JAX calls one emulating function from all lines that have the same op, so each call gets a copy.
    """
    symbols = ir.SymbolTable(module.operation)
    sites: dict[ir.Operation, ir.Operation] = {}
    has_asserts = functools.cache(lambda function: bool(_asserts_in(function)))
    originals: dict[ir.Operation, None] = {}
    for call in stablehlo.find(module.operation, ["func.call"]):
        callee = stablehlo.callee_of(call, symbols)
        if callee and emulation.ATTRIBUTE in callee.attributes and has_asserts(callee):
            copy = callee.clone(ir.InsertionPoint(callee)).operation
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbols.insert(copy).value)
            sites.update(dict.fromkeys(_asserts_in(copy), call))
            originals[callee] = None
    for callee in originals:
        symbols.erase(callee)
    return [(op, sites.get(op, op)) for op in _asserts_in(module.operation)]


def _fail(
    heading: str, messages: Sequence[str], names: Sequence[str], numbers: Any, text: Any = ()
) -> NoReturn:
    kind, *facts = np.asarray(numbers).tolist()
    decoded = np.asarray(text).tobytes().rstrip(b"\0").decode(errors="replace")
    details = messages[kind].format(**dict(zip(names, facts, strict=True)), text=decoded)
    raise RuntimeAssertError(f"{heading}: {details}")
