"""Reads a module's sharding groups into the structs of xla_plugin/sharding/module.h."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.compat.xla import IMPLIED_MEMBER
from pocketpod.compiler import locations
from pocketpod.compiler.groups import group_ops
from pocketpod.compiler.groups.pins import PinnedSharding, PinnedShardings
from pocketpod.compiler.meshes import Meshes
from pocketpod.compiler.stablehlo import callee_of, shardings_of, terminator_of

_NO_REGION = -1
_MAX_BYTES = 1 << 44  # Keeps the sum over all members within 64 bits.
_KEEP_CONSTANT = {
    f"stablehlo.{name}" for name in ("broadcast_in_dim", "constant", "convert", "iota", "reshape")
}
_Value = Any


@dataclasses.dataclass(frozen=True, slots=True)
class Member:
    """An op that puts a value into a group. Member in module.h describes the shared fields."""

    op: ir.Operation
    function: int
    region: int
    group: int
    is_hint: bool
    value: int
    origin: int
    dims: Sequence[int]
    array: int
    bytes: int
    is_region_argument: bool
    is_only_result: bool
    pin: Sequence[int]
    pinned_by: PinnedSharding | None
    kept: Sequence[int] | None
    """The dimensions of `array` that the value has, or None if it is the array itself."""


@dataclasses.dataclass(frozen=True, slots=True)
class Call:
    op: ir.Operation
    function: int
    region: int
    callee: int


@dataclasses.dataclass(frozen=True)
class ShardingGroups:
    members: Sequence[Member]
    calls: Sequence[Call]

    def member_source(self, i: int) -> str:
        return _source(self.members[i].op)

    def call_source(self, i: int) -> str:
        return _source(self.calls[i].op)

    def pin_text(self, i: int) -> str:
        member = self.members[i]
        part = "" if member.kept is None else f"dimension {', '.join(map(str, member.kept))} of "
        return f"{part}{member.pinned_by}"


def read(module: ir.Module, devices: int) -> ShardingGroups:
    return _Reader(module, devices).groups()


class _Reader:
    def __init__(self, module: ir.Module, devices: int) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._meshes = Meshes(module, devices)
        self._pins = PinnedShardings(module, devices)
        main = self._symbols["main"].operation
        functions = [view.operation for view in module.body.operations if len(view.regions)]
        self._functions = {op: i for i, op in enumerate(dict.fromkeys([main, *functions]))}
        self._regions = 0
        self._numbers: dict[_Value, int] = {}
        self._found: list[tuple[ir.Operation, int, int, int, bool]] = []
        self._calls: list[Call] = []
        self._region_arguments: set[_Value] = set()
        # Maps the result of a GSPMD member op to its operand, since the two are the same value.
        self._same: dict[_Value, _Value] = {}
        # Maps a value to another that has the same shape and, unless it is pinned, sharding.
        self._sources: dict[_Value, _Value] = {}
        self._origins: dict[_Value, _Value] = {}
        self._constrained: list[ir.Operation] = []

        self._pins.record_arguments(main)
        for function, index in self._functions.items():
            self._read_regions(function, index, _NO_REGION)
        returned = self._pins.record_results(main)
        is_pinned = len(returned) == 1 and returned[0] in self._pins.by_value
        self._only_result = set(returned if is_pinned else ())

    def groups(self) -> ShardingGroups:
        pins = self._pins.by_value
        # An unpinned value takes the sharding of the first constraint on it.
        for op in self._constrained:
            pins.setdefault(op.operands[0], pins[op.result])
        for value, pin in list(pins.items()):
            pins.setdefault(self._origin(value), pin)
        return ShardingGroups([self._member(*found) for found in self._found], self._calls)

    def _read_regions(self, parent: ir.Operation, function: int, region: int) -> None:
        for body in parent.regions:
            for block in body:
                for view in block.operations:
                    self._read(view.operation, function, region)

    def _read(self, op: ir.Operation, function: int, region: int) -> None:
        name = op.name
        if group := group_ops.group_of(op):
            self._found.append((op, function, region, *group))
            for result in op.results:
                self._sources[result] = op.operands[0]
                self._same[result] = self._same.get(op.operands[0], op.operands[0])
        elif name in ("sdy.sharding_constraint", "sdy.reshard") or (
            group_ops.is_custom_call(op, "Sharding") and "mhlo.sharding" in op.attributes
        ):
            if self._pins.record_constraint(op):
                self._constrained.append(op)
            else:
                self._sources[op.result] = op.operands[0]
        elif callee := callee_of(op, self._symbols):
            # Under GSPMD, the body of a shard_map is a function of manually sharded values.
            if any(_is_result_of(operand, "SPMDFullToShardShape") for operand in op.operands):
                region = self._regions = self._regions + 1
            self._calls.append(Call(op, function, region, self._functions[callee]))
            arguments = callee.regions[0].blocks[0].arguments
            for argument, operand in zip(arguments, op.operands, strict=True):
                self._sources.setdefault(argument, operand)
        elif name == "sdy.manual_computation":
            self._pins.record_shard_map(op)
            if self._is_partly_manual(op):
                self._region_arguments.update(op.regions[0].blocks[0].arguments)
            self._regions += 1
            self._read_regions(op, function, self._regions)
        elif len(op.regions):
            if name == "stablehlo.while":
                self._record_invariants(op)
            self._read_regions(op, function, region)

    def _record_invariants(self, loop: ir.Operation) -> None:
        body = loop.regions[1].blocks[0]
        returned = terminator_of(body).operands
        for first, argument, last in zip(loop.operands, body.arguments, returned, strict=True):
            if last == argument:
                self._sources[argument] = first

    def _is_partly_manual(self, op: ir.Operation) -> bool:
        manual = len(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        meshes = (self._meshes.mesh(s.mesh_or_ref) for s in shardings_of(op, "in_shardings"))
        return any(len(mesh.axes) > manual for mesh in meshes)

    def _origin(self, value: _Value) -> _Value:
        path: dict[_Value, None] = {}
        while value not in self._origins and value in self._sources and value not in path:
            path[value] = None
            value = self._sources[value]
        origin = self._origins.get(value, value)
        self._origins.update(dict.fromkeys(path, origin))
        return origin

    def _number(self, value: _Value) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def _member(
        self, op: ir.Operation, function: int, region: int, group: int, is_hint: bool
    ) -> Member:
        value: _Value = op.operands[0]
        origin = self._origin(value)
        array, kept = _reduce_operand(origin)
        pin = (
            None
            if IMPLIED_MEMBER in op.attributes
            else self._pins.by_value.get(self._origin(array))
        )
        return Member(
            op,
            function,
            region,
            group,
            is_hint,
            value=self._number(self._same.get(value, value)),
            # Shardy copies a constant for each use, so no sharding propagates through one.
            origin=self._number(value if _is_constant(origin) else origin),
            array=self._number(self._origin(array)),
            dims=value.type.shape,
            bytes=_bytes(array.type),
            is_region_argument=value in self._region_arguments,
            is_only_result=not self._only_result.isdisjoint(op.results),
            kept=None if array is origin else kept,
            pin=[pin.tilings[dim] for dim in kept] if pin else (),
            pinned_by=pin,
        )


def _is_result_of(value: _Value, target: str) -> bool:
    return isinstance(value, ir.OpResult) and group_ops.is_custom_call(
        value.owner.operation, target
    )


def _is_constant(value: _Value) -> bool:
    while isinstance(value, ir.OpResult) and value.owner.operation.name in _KEEP_CONSTANT:
        if not len(value.owner.operands):
            return True
        value = value.owner.operands[0]
    return False


def _reduce_operand(value: _Value) -> tuple[_Value, Sequence[int]]:
    """Returns the array that `value` reduces, or else `value`, and the dimensions that are left.

    `shard_alike` ties single dimensions by putting such a reduction into a group.
    """
    if not isinstance(value, ir.OpResult) or value.owner.operation.name != "stablehlo.reduce":
        return value, range(value.type.rank)
    op = value.owner.operation
    array: _Value = op.operands[0]
    reduced = list(ir.DenseI64ArrayAttr(op.attributes["dimensions"]))
    return array, [dim for dim in range(array.type.rank) if dim not in reduced]


def _bytes(tensor: Any) -> int:
    is_complex = isinstance(tensor.element_type, ir.ComplexType)
    bits = 2 * tensor.element_type.element_type.width if is_complex else tensor.element_type.width
    return min(int(math.prod(tensor.shape) * ((bits + 7) // 8)), _MAX_BYTES)


def _source(op: ir.Operation) -> str:
    return locations.source_of([op]).removeprefix(" at ") or "an unknown line"
