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

_OPS = ("stablehlo.composite", runtime_asserts.TEXT_TARGET)


class RuntimeAssertError(Exception):
    """An assertion has found a mistake in the user's program. The message needs no traceback."""


class AssertCallback(callbacks.HostCallback):
    """A callback that the engine makes from the module alone, so it needs no saving."""


def lower_runtime_asserts(program: Program) -> Program:
    if program.op_names.isdisjoint(_OPS) or not _asserts_in(program.module.operation):
        return program
    module, made = program.copy_module(), [*program.callbacks]
    with module.context:
        for op, site in _with_sites(module):
            is_text = stablehlo.name_of(op) == runtime_asserts.TEXT_TARGET
            key = "mhlo.backend_config" if is_text else "composite_attributes"
            attributes = ir.DictAttr(op.attributes[key])
            heading = ir.StringAttr(attributes["subject"]).value + locations.source_of([site])
            numbers: Any = op.results[0].type
            if is_text:
                fail, dtype = functools.partial(_fail_with_text, heading), "uint8"
            else:
                texts = json.loads(ir.StringAttr(attributes["messages"]).value)
                fail = functools.partial(_fail, heading, *texts)
                dtype = f"int{numbers.element_type.width}"
            result = jax.ShapeDtypeStruct(numbers.shape, dtype)
            with ir.InsertionPoint(op), op.location:
                call = callbacks.emit_assertion(len(made), [*op.operands])
            op.results[0].replace_all_uses_with(call.results[0])
            op.erase()
            made.append(AssertCallback(fail, [result], has_token=False))
    return dataclasses.replace(program, module=module, callbacks=made)


def _asserts_in(parent: ir.Operation) -> list[ir.Operation]:
    return [
        op
        for op in stablehlo.find(parent, _OPS)
        if op.name != "stablehlo.composite"
        or ir.StringAttr(op.attributes["name"]).value == runtime_asserts.COMPOSITE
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


def _fail(heading: str, messages: Sequence[str], names: Sequence[str], numbers: Any) -> NoReturn:
    kind, *facts = np.asarray(numbers).tolist()
    details = messages[kind].format(**dict(zip(names, facts, strict=True)))
    raise RuntimeAssertError(f"{heading}: {details}")


def _fail_with_text(heading: str, text: Any) -> NoReturn:
    details = np.asarray(text).tobytes().rstrip(b"\0").decode(errors="replace")
    raise RuntimeAssertError(f"{heading}: {details}")
