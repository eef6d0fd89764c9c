"""Implements all-reduces, such as psum and pmax, as reductions over an array's dimension."""

import dataclasses
import functools

import numpy as np
from jax.extend.mlir import ir

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import Indices, ReplicaClasses, ReplicaGroups, indices
from pocketpod.executors.fold.exchanges import GroupedExchange
from pocketpod.executors.fold.per_device import PerDeviceValue

REDUCERS = frozenset(("add", "and", "maximum", "minimum", "multiply", "or"))
_ON_BOOLEANS = {"add": "or", "maximum": "or", "minimum": "and", "multiply": "and"}


def accumulator(element: ir.Type) -> ir.Type:
    """Returns the type to reduce in, since a long chain of bfloat16 additions loses every digit."""
    is_narrow = isinstance(element, ir.FloatType) and element.width < 32
    return ir.F32Type.get() if is_narrow else element


def can_regroup(element: ir.Type) -> bool:
    """Returns whether sums of this type may be taken in another order, and in its `accumulator`.

    In a float type of a small range, such as float16, that would change what overflows.
    """
    return element != ops.integer(1) and (
        accumulator(element) == element or isinstance(element, ir.BF16Type)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ReductionTerms:
    """The shards that an all-reduce combines, without duplicate groups and duplicate members."""

    devices: Indices
    """A row of devices for each distinct group. Short rows end in -1."""
    repeats: int
    """The number of group members that hold the same shard as each of `devices`."""
    results: ReplicaClasses
    """The result's replica classes, of which the i-th gets the reduction of row i."""

    @property
    def is_full(self) -> bool:
        return bool(self.devices.min() >= 0)

    def finish(self, sums: Value, element: ir.Type) -> PerDeviceValue:
        """Returns the all-reduce's result, given the reduction of each row of `devices`."""
        total = ops.convert(ops.scale(sums, self.repeats), element)
        return PerDeviceValue.stack(total, self.results.class_of)


@functools.lru_cache(maxsize=64)
def terms(groups: ReplicaGroups, classes: ReplicaClasses) -> ReductionTerms:
    members, results = groups.deduplicate(classes)
    if members.min() >= 0:
        held = classes.class_of[members]
        found = [np.unique(row, return_index=True, return_counts=True) for row in held]
        repeats = {int(count) for _, _, counts in found for count in counts}
        if len(repeats) == 1:
            kept = [row[np.sort(first)] for row, (_, first, _) in zip(members, found, strict=True)]
            return ReductionTerms(indices(kept), repeats.pop(), results)
    return ReductionTerms(members, 1, results)


@dataclasses.dataclass(frozen=True, eq=False)
class AllReduce(GroupedExchange):
    reducer: str
    element: ir.Type | None = None
    """The result's element type, if that is not the operand's."""

    def sums_numbers(self, element: ir.Type) -> bool:
        return self.reducer == "add" and element != ops.integer(1)

    def apply(self, operand: PerDeviceValue, classes: ReplicaClasses) -> PerDeviceValue:
        element = operand.array.type.element_type
        is_boolean = element == ops.integer(1)
        reducer = _ON_BOOLEANS.get(self.reducer, self.reducer) if is_boolean else self.reducer
        found = terms(self.groups, classes)
        # Duplicates matter to a multiplication, but not to the other reducers.
        if reducer != "add":
            members = self.groups.deduplicate(classes)[0]
            devices = members if reducer == "multiply" else found.devices
            found = ReductionTerms(devices, 1, found.results)

        values = ops.convert(operand.at(found.devices), accumulator(element))
        identity = _identity(reducer, values.type.element_type)
        neutral = ops.broadcast(identity, ops.dims_of(values))
        if not found.is_full:
            present = ops.convert(ops.constant(found.devices >= 0), ops.integer(1))
            values = ops.select(present, values, neutral)
        if reducer in ("maximum", "minimum") and isinstance(element, ir.FloatType):
            # XLA:CPU's all-reduce ignores a NaN, whereas its `reduce` would return it.
            values = ops.select(ops.compare(values, "EQ", values), values, neutral)
        return found.finish(ops.reduce(values, 1, reducer, identity), self.element or element)


def _identity(reducer: str, element: ir.Type) -> Value:
    if reducer in ("add", "multiply", "or"):
        return ops.convert(ops.constant(int(reducer == "multiply")), element)
    if isinstance(element, ir.FloatType):
        infinity = -np.inf if reducer == "maximum" else np.inf
        return ops.convert(ops.constant(infinity, np.float32), element)
    integer = ir.IntegerType(element)
    if reducer == "and" or (reducer == "minimum" and integer.is_unsigned):
        return ops.elementwise("not", ops.convert(ops.constant(0), element))
    lowest = 0 if integer.is_unsigned else -(2 ** (integer.width - 1))
    bound = lowest if reducer == "maximum" else ~lowest
    return ops.convert(ops.constant(bound, np.int64), element)
