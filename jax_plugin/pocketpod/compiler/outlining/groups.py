"""Cuts main's ops into groups, between which only keys and scalars pass."""

import collections
import dataclasses
import graphlib
import math
from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend.mlir import ir

from pocketpod.analysis import sources
from pocketpod.compiler import locations
from pocketpod.compiler.stablehlo import inputs_of

Value = Any
"""An ir.Value, whose type the bindings narrow only at run time."""

CONSTANT, SLICE = "stablehlo.constant", "stablehlo.slice"
_KEY_ELEMENTS = 4
_KEY_ARRAY_ELEMENTS = 1 << 16


@dataclasses.dataclass(eq=False)
class Group:
    ops: list[ir.Operation] = dataclasses.field(default_factory=list)
    inputs: dict[Value, None] = dataclasses.field(default_factory=dict)
    """The values that it takes from other groups or from main's parameters, as an ordered set."""
    outputs: list[tuple[Value, int | None]] = dataclasses.field(default_factory=list)
    """Each output has its position among main's results, or None if it is for other groups."""


def is_key_array(value: Value) -> bool:
    """Returns whether the value is small enough to be a key, a scalar or an array of keys."""
    return _size(value.type) <= _KEY_ARRAY_ELEMENTS


def cut(main: ir.Block) -> list[Group] | None:
    """Returns the groups in topological order, or None if main cannot be cut.

    Each of main's results must come from an op.
    """
    *ops, terminator = [view.operation for view in main.operations]
    producers: dict[Value, int] = {value: i for i, op in enumerate(ops) for value in op.results}
    returned = list(terminator.operands)
    leaders = list(range(len(ops)))

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = i = leaders[leaders[i]]
        return i

    inputs = [*map(inputs_of, ops)]
    users: list[list[int]] = [[] for _ in ops]
    joined = set()
    for i, op in enumerate(ops):
        for value in inputs[i]:
            source = producers.get(value)
            if source is not None:
                users[source].append(i)
            if _is_key(value) or (_is_key_lookup(op) and is_key_array(value)):
                continue
            if source is None:
                return None
            leaders[leader(source)] = leader(i)
            joined |= {source, i}

    # An op on keys and scalars joins the group of its users, if they are all in one.
    joined |= {producers[value] for value in returned}
    for i in reversed(range(len(ops))):
        using = set() if i in joined else {*map(leader, users[i])}
        if len(using) == 1 and all(map(_is_key, ops[i].results)):
            leaders[i] = using.pop()

    by_leader: dict[int, Group] = collections.defaultdict(Group)
    owners = [by_leader[leader(i)] for i in range(len(ops))]
    needs: dict[Group, dict[Group, None]] = {group: {} for group in owners}
    shared: dict[Value, Group] = {}
    for op, group, values in zip(ops, owners, inputs, strict=True):
        group.ops.append(op)
        for value in values:
            owner = owners[producers[value]] if value in producers else None
            if owner is not group:
                group.inputs[value] = None
                if owner is not None:
                    shared[value], needs[group][owner] = owner, None
    for value, group in shared.items():
        group.outputs.append((value, None))
    for position, value in enumerate(returned):
        owners[producers[value]].outputs.append((value, position))
    try:
        return [each for each in graphlib.TopologicalSorter(needs).static_order() if each.outputs]
    except graphlib.CycleError:
        return None


def literals_of(op: ir.Operation) -> tuple[Any, ...]:
    """Returns what may differ between alike groups: a scalar constant, or where a key is found."""
    name = op.name
    if name == CONSTANT and not op.result.type.shape:
        return (op.attributes["value"],)
    if name != SLICE or not _is_key_lookup(op):
        return ()
    starts, strides = (ir.DenseI64ArrayAttr(op.attributes[k]) for k in ("start_indices", "strides"))
    return tuple(starts) if all(stride == 1 for stride in strides) else ()


def describe(group: Group) -> tuple[Hashable, list[Any]]:
    """Returns a key that is equal for groups that differ only in their literals, and those."""
    numbers = {value: i for i, value in enumerate(group.inputs)}

    def structure(op: ir.Operation, *, has_literals: bool = False) -> Iterator[Hashable]:
        yield op.name, *(numbers[value] for value in op.operands)
        attributes = op.attributes
        for i in range(0 if has_literals else len(attributes)):
            named = attributes[i]
            yield named.name, named.attr
        for block in (block for region in op.regions for block in region):
            yield (*map(define, block.arguments),)
            yield tuple(part for view in block.operations for part in structure(view.operation))
        yield from map(define, op.results)

    def define(value: Value) -> Hashable:
        numbers[value] = len(numbers)
        return value.type  # type: ignore[no-any-return]

    key: list[Hashable] = [value.type for value in group.inputs]
    literals: list[Any] = []
    for op in group.ops:
        literals += (own := literals_of(op))
        key += structure(op, has_literals=bool(own))
    key += (numbers[value] for value, _ in group.outputs)
    # A finding names the line of a function's op for all of its calls.
    key.append(sources.innermost(locations.frames_of(group.ops[-1].location)))
    return tuple(key), literals


def _is_key(value: Value) -> bool:
    return _size(value.type) <= _KEY_ELEMENTS


def _is_key_lookup(op: ir.Operation) -> bool:
    return op.name in (SLICE, "stablehlo.dynamic_slice") and _is_key(op.result)


def _size(type_: Any) -> float:
    is_array = isinstance(type_, ir.RankedTensorType) and type_.has_static_shape
    return math.prod(type_.shape) if is_array else math.inf
