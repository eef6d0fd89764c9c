"""Evaluates integers that depend only on a device's index, such as `axis_index`, to tables.

A table has each device's value. Without one, such an integer would count as different on every
device, and so would everything that depends on it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from pocketpod.compiler.meshes import dense
from pocketpod.compiler.replica_classes import Indices, indices
from pocketpod.executors.fold.graph import Var

# On values from 0 to 2**31 - 1, these ops behave alike in every integer type of 32 bits or more.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "and": operator.and_,
    "convert": operator.pos,
    "divide": operator.floordiv,
    "multiply": operator.mul,
    "remainder": operator.mod,
    "reshape": operator.pos,
    "shift_right_logical": operator.rshift,
    "subtract": operator.sub,
}


def evaluate(kind: str, operands: Sequence[Var], results: Sequence[Var]) -> Indices | None:
    """Returns each device's result of the op, or None if that is not known at compile time."""
    if not any(var.producer and var.producer.table is not None for var in operands):
        return None
    if (kind not in _FUNCTIONS and kind != "dynamic_slice") or results[0].dims not in ([], [1]):
        return None
    values = [_known(var) for var in operands]
    if not _is_int32_or_wider(results[0]) or any(value is None for value in values):
        return None
    known: list[Any] = values
    if kind == "dynamic_slice":
        is_constant = operands[0].producer and operands[0].producer.table is None
        result = np.take(known[0], known[1], mode="clip") if is_constant and known[1:] else None
    elif kind in ("divide", "remainder") and not np.all(known[1]):
        result = None
    else:
        result = _FUNCTIONS[kind](*known)
    return indices(result) if result is not None and _is_small(result) else None


def _known(var: Var) -> Any:
    node = var.producer
    if node is not None and node.table is not None:
        return node.table.astype(np.int64)
    if node is None or node.kind != "constant" or len(var.dims) > 1 or not _is_int32_or_wider(var):
        return None
    values = dense(node.op.attributes["value"])
    return values.astype(np.int64) if values.size and _is_small(values) else None


def _is_int32_or_wider(var: Var) -> bool:
    return isinstance(var.element, ir.IntegerType) and var.element.width >= 32


def _is_small(values: Any) -> bool:
    return bool(values.min() >= 0 and values.max() < 2**31)
