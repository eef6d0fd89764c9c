"""Finds the pinned shardings: those that a program states for a value, as in a constraint."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from pocketpod.compat import xla
from pocketpod.compiler import locations
from pocketpod.compiler.groups import group_ops
from pocketpod.compiler.meshes import Meshes
from pocketpod.compiler.stablehlo import shardings_of, terminator_of

OPEN = -1
"""Marks a dimension whose sharding is left to the compiler."""
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")


@dataclasses.dataclass(frozen=True)
class PinnedSharding:
    tilings: Sequence[int]
    """For each dimension, OPEN or an id that is equal for dimensions that are sharded alike."""
    sharding: str
    location: ir.Location

    def __str__(self) -> str:
        if line := locations.line_of(self.location):
            return f"{self.sharding} at {line[0]}:{line[1]}"
        name = re.fullmatch(r'loc\("(.*)"\)', str(self.location))
        return f"{self.sharding} for `{name[1]}`" if name else self.sharding


class PinnedShardings:
    """Collects the pinned shardings of one module's values in `by_value`."""

    def __init__(self, module: ir.Module, devices: int) -> None:
        self._meshes = Meshes(module, devices)
        self._devices = devices
        self._numbers: dict[Hashable, int] = {}
        self._read: dict[tuple[ir.Attribute, int], tuple[list[int], str]] = {}
        self.by_value: dict[Any, PinnedSharding] = {}

    def record_arguments(self, main: ir.Operation) -> None:
        for argument, attrs in zip(
            _body(main).arguments, _attribute_dicts(main, "arg_attrs"), strict=False
        ):
            self._record_attrs(argument, attrs, argument.location)

    def record_results(self, main: ir.Operation) -> list[Any]:
        """Records the shardings of main's results, and returns the values that main returns."""
        returned = terminator_of(_body(main)).operands
        for value, attrs in zip(returned, _attribute_dicts(main, "res_attrs"), strict=False):
            name = attrs["jax.result_info"].value if "jax.result_info" in attrs else "result"
            self._record_attrs(value, attrs, ir.Location.name(name))
        return list(returned)

    def record_shard_map(self, op: ir.Operation) -> None:
        for result, sharding in zip(op.results, shardings_of(op, "out_shardings"), strict=True):
            self._record(result, sharding, op.location)

    def record_constraint(self, op: ir.Operation) -> bool:
        """Records a constraint's sharding. Returns False if it pins nothing, and so is a copy."""
        is_gspmd = op.name == "stablehlo.custom_call"
        sharding = op.attributes["mhlo.sharding" if is_gspmd else "sharding"]
        if is_gspmd and "backend_config" in op.attributes:
            open_dims = re.findall(r"\d+", str(op.attributes["backend_config"]))
        else:
            open_dims = []
        return self._record(op.result, sharding, op.location, [*map(int, open_dims)])

    def _record_attrs(self, value: Any, attrs: Any, location: ir.Location) -> None:
        for name in _SHARDINGS:
            if name in attrs:
                self._record(value, attrs[name], location)

    def _record(
        self, value: Any, sharding: Any, location: ir.Location, open_dims: Sequence[int] = ()
    ) -> bool:
        if not isinstance(value.type, ir.RankedTensorType):
            return False
        key = sharding, value.type.rank
        if key not in self._read:
            is_gspmd = isinstance(sharding, ir.StringAttr)
            self._read[key] = self._read_gspmd(*key) if is_gspmd else self._read_shardy(sharding)
        tilings, text = self._read[key]
        tilings = [OPEN if dim in open_dims else tiling for dim, tiling in enumerate(tilings)]
        is_pin = any(tiling != OPEN for tiling in tilings)
        if is_pin:
            self.by_value.setdefault(value, PinnedSharding(tilings, text, location))
        return is_pin

    def _number(self, tiles: Any) -> int:
        """Returns the id of a dimension's sharding, given each device's tile index along it."""
        key = np.asarray(tiles, np.int32).tobytes()
        return self._numbers.setdefault(key, len(self._numbers))

    def _read_shardy(self, attribute: Any) -> tuple[list[int], str]:
        sharding = sdy.TensorShardingAttr(attribute)
        mesh = self._meshes.mesh(sharding.mesh_or_ref)
        tilings, names = [], []
        for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings):
            axes = tuple(sdy.AxisRefAttr(axis).name for axis in dimension.axes)
            if dimension.is_closed and not mesh.is_one_device:
                groups = self._meshes.along(mesh, [*map(mesh.axis, dimension.axes)])
                tilings.append(self._number(groups.position))
                names.append(repr(axes if len(axes) > 1 else axes[0] if axes else None))
            else:
                tilings.append(OPEN)
                names.append("UNCONSTRAINED")
        return tilings, f"P({', '.join(names)})"

    def _read_gspmd(self, attribute: ir.Attribute, rank: int) -> tuple[list[int], str]:
        sharding = group_ops.gspmd_sharding(attribute)
        if sharding.type == sharding.REPLICATED:
            return [self._number([0] * self._devices)] * rank, "replicated"
        grid = xla.tile_assignment(sharding.SerializeToString())
        if grid is None:
            return [], ""
        places = np.unravel_index(np.argsort(grid, axis=None), grid.shape)
        return [*map(self._number, places[:rank])], f"cut into {grid.shape[:rank]} tiles"


def _body(function: ir.Operation) -> Any:
    return function.regions[0].blocks[0]


def _attribute_dicts(function: ir.Operation, name: str) -> list[Any]:
    attributes = function.attributes
    return [*map(ir.DictAttr, ir.ArrayAttr(attributes[name]))] if name in attributes else []
