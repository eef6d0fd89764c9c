"""Holds a program's parameters and results to the shardings that they have in the view.

XLA chooses the shardings that the user has left open, from the ops that it finds. A run pass that
replaces one op by several may change that choice, and so asks for this before XLA partitions.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.analysis.device_module import DeviceModule
from pocketpod.compat import xla
from pocketpod.compiler import ops, stablehlo
from pocketpod.compiler.program import Program

_REQUEST = "pocketpod.pin_shardings"
_AXIS = "devices"
_SHARDY, _GSPMD = "sdy.sharding", "mhlo.sharding"


def request(module: ir.Module) -> None:
    module.operation.attributes[_REQUEST] = ir.UnitAttr.get()


def is_requested(program: Program) -> bool:
    return program.options.partitions > 1 and _REQUEST in program.module.operation.attributes


def pin(program: Program, view: DeviceModule) -> Program:
    """Returns the program with the view's sharding on each parameter and result that is open."""
    module = program.copy_module()
    with module.context, ir.Location.unknown():
        main = ir.SymbolTable(module.operation)["main"].operation
        body = main.regions[0].blocks[0]
        end = stablehlo.terminator_of(body)
        pins = _Pins(module, program.options.partitions, has_meshes="sdy.mesh" in program.op_names)
        with ir.InsertionPoint(end):
            results = [*end.operands]
            for i, sharding in pins.annotate(main, "res_attrs", results, view.result_shardings):
                end.operands[i] = pins.isolate(results[i], sharding)
        with ir.InsertionPoint.at_block_begin(body):
            given = [*body.arguments]
            for i, sharding in pins.annotate(main, "arg_attrs", given, view.parameter_shardings):
                isolated = pins.isolate(given[i], sharding)
                given[i].replace_all_uses_except(isolated, isolated.owner.operation)
    return program.with_module(module)


class _Pins:
    def __init__(self, module: ir.Module, device_count: int, *, has_meshes: bool) -> None:
        self._module, self._device_count, self._has_meshes = module, device_count, has_meshes
        self._key = _SHARDY if has_meshes else _GSPMD
        self._meshes: dict[tuple[int, ...], str] = {}

    def annotate(
        self, main: ir.Operation, key: str, values: Sequence[ops.Value], shardings: Sequence[bytes]
    ) -> Iterator[tuple[int, ir.Attribute]]:
        """Sets the shardings of those values that are open, and yields their indices with them."""
        listed: Any = main.attributes[key] if key in main.attributes else [()] * len(values)
        entries = [{each[i].name: each[i].attr for i in range(len(each))} for each in listed]
        # A single sharding applies to all, and none means replicated.
        repeated = itertools.cycle(shardings or [b""])
        for i, (value, entry, sharding) in enumerate(zip(values, entries, repeated, strict=False)):
            rank = getattr(value.type, "rank", 0)
            if rank and _is_open(entry.get(self._key)):
                entry[self._key] = self._attribute(sharding, rank)
                yield i, entry[self._key]
        main.attributes[key] = ir.ArrayAttr.get([*map(ir.DictAttr.get, entries)])

    def isolate(self, value: ops.Value, sharding: ir.Attribute) -> ops.Value:
        """Returns a copy of `value`, such that neither one's sharding can change the other's."""
        if self._has_meshes:
            in_neither_direction = ir.IntegerAttr.get(ops.integer(32), 0)
            attributes: dict[str, ir.Attribute] = {"allowed_direction": in_neither_direction}
            barrier = ir.Operation.create(
                "sdy.propagation_barrier", [value.type], [value], attributes
            )
            return barrier.result
        attributes = {"call_target_name": ir.StringAttr.get("Sharding"), _GSPMD: sharding}
        return ops.create("custom_call", value.type, [value], **attributes)

    def _attribute(self, sharding: bytes, rank: int) -> ir.Attribute:
        if not self._has_meshes:
            return ir.StringAttr.get(xla.sharding_text(sharding))
        grid, count = xla.tile_assignment(sharding), self._device_count
        if grid is None:
            grid = np.arange(count).reshape(*[1] * rank, count)
        # The view has no names for axes, so the shardings use parts of one axis of all devices.
        order: tuple[int, ...] = ()
        if not _follows_axes(grid):
            order, grid = tuple(grid.ravel().tolist()), np.arange(count).reshape(grid.shape)

        def part(size: int, stride: int) -> ir.Attribute:
            info = None if size == count else sdy.SubAxisInfoAttr.get(count // size // stride, size)
            return sdy.AxisRefAttr.get(_AXIS, info)

        lines = (np.moveaxis(grid, i, 0).reshape(grid.shape[i], -1)[:, 0] for i in range(rank))
        dimensions = [
            sdy.DimensionShardingAttr.get([part(*axis) for axis in _axes(line)], is_closed=True)
            for line in lines
        ]
        return sdy.TensorShardingAttr.get(self._mesh(order), dimensions)

    def _mesh(self, order: tuple[int, ...]) -> ir.Attribute:
        """Returns a mesh with the devices in this order, or in the usual one if it is empty."""
        if order not in self._meshes:
            self._meshes[order] = f"pocketpod_pinned_{len(self._meshes)}"
            axis = sdy.MeshAxisAttr.get(_AXIS, self._device_count)
            with ir.InsertionPoint.at_block_begin(self._module.body):
                sdy.mesh(self._meshes[order], sdy.MeshAttr.get([axis], [*order]))
        return ir.FlatSymbolRefAttr.get(self._meshes[order])


def _axes(devices: npt.NDArray[Any]) -> list[tuple[int, int]]:
    """Returns the sizes and strides of the mesh axes that list `devices`, the major one first."""
    axes, rest = [], devices.ravel()
    while len(rest) > 1:
        is_in_step = rest == rest[1] * np.arange(len(rest))
        size = len(rest) if is_in_step.all() else int(is_in_step.argmin())
        if size < 2:
            return []
        axes.append((size, int(rest[1])))
        rest = rest[::size]
    return axes[::-1]


def _follows_axes(grid: npt.NDArray[Any]) -> bool:
    """Returns whether the devices are in an order that a mesh gives without a list of them."""
    offsets = np.zeros(1, int)
    for size, stride in _axes(grid):
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    return np.array_equal(offsets, grid.ravel())


def _is_open(sharding: Any) -> bool:
    if sharding is None or isinstance(sharding, ir.StringAttr):
        return sharding is None
    dimensions = sdy.TensorShardingAttr(sharding).dimension_shardings
    return not all(sdy.DimensionShardingAttr(each).is_closed for each in dimensions)
