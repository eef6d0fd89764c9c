"""Reads meshes and replica groups from a module, in each of their encodings."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from pocketpod import hlo
from pocketpod.compiler.replica_classes import Indices, ReplicaGroups, indices


@dataclasses.dataclass(frozen=True)
class Axis:
    """A mesh axis or sub-axis, as one digit of a device's index in the flattened mesh."""

    size: int
    stride: int


@dataclasses.dataclass(frozen=True, eq=False)
class Mesh:
    axes: dict[str, Axis]
    devices: Indices
    """The mesh's devices, in row-major order."""

    @property
    def is_one_device(self) -> bool:
        """Whether this is a maximal mesh, which names one device to run on. An empty one is not."""
        return not self.axes and len(self.devices) == 1

    def axis(self, reference: Any) -> Axis:
        """Returns the axis or sub-axis that an AxisRefAttr names."""
        is_sdy = sdy.AxisRefAttr.isinstance(reference)
        dialect: Any = sdy if is_sdy else stablehlo
        reference = dialect.AxisRefAttr(reference)
        full_axis = self.axes[reference.name]
        if reference.sub_axis_info is None:
            return full_axis
        part = dialect.SubAxisInfoAttr(reference.sub_axis_info)
        return Axis(part.size, full_axis.stride * full_axis.size // (part.pre_size * part.size))

    def groups(self, axes: Iterable[Axis]) -> ReplicaGroups:
        """Returns the groups of devices that differ only along `axes`, given major to minor."""
        return ReplicaGroups(
            hlo.groups_along(self.devices, ((axis.size, axis.stride) for axis in axes))
        )


class Meshes:
    """Reads the meshes and replica groups of one module, and caches the groups."""

    def __init__(self, module: ir.Module, devices: int) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._devices = devices
        self._groups: dict[object, ReplicaGroups] = {}

    def mesh(self, attribute: Any) -> Mesh:
        if isinstance(attribute, ir.FlatSymbolRefAttr):
            attribute = self._symbols[attribute.value].attributes["mesh"]
        dialect: Any = sdy if sdy.MeshAttr.isinstance(attribute) else stablehlo
        mesh = dialect.MeshAttr(attribute)
        listed = [dialect.MeshAxisAttr(axis) for axis in mesh.axes]
        sizes = [axis.size for axis in listed]
        axes = {a.name: Axis(a.size, math.prod(sizes[i + 1 :])) for i, a in enumerate(listed)}
        ids: Any = [] if mesh.device_ids is None else np.array(mesh.device_ids)
        return Mesh(axes, indices(ids if len(ids) else np.arange(self._devices)))

    def along(self, mesh: Mesh, axes: Sequence[Axis]) -> ReplicaGroups:
        key = (mesh.devices.tobytes(), tuple(axes))
        if key not in self._groups:
            self._groups[key] = mesh.groups(axes)
        return self._groups[key]

    def replica_groups(self, op: ir.Operation) -> ReplicaGroups:
        """Returns the groups of a collective, assuming that the program has one replica."""
        attributes, everyone = op.attributes, np.arange(self._devices)
        if "channel_handle" not in attributes:
            return ReplicaGroups(everyone[:, None])
        if op.name != "stablehlo.all_to_all" and "use_global_device_ids" not in attributes:
            return ReplicaGroups([everyone])
        listed = attributes["replica_groups"]
        if listed not in self._groups:
            if isinstance(listed, ir.DenseElementsAttr):
                self._groups[listed] = ReplicaGroups(dense(listed) if len(listed) else [everyone])
            else:
                by_axes: Any = stablehlo.ReplicaGroupMeshAxesAttr(listed)
                mesh = self.mesh(by_axes.mesh)
                self._groups[listed] = self.along(mesh, list(map(mesh.axis, by_axes.axes)))
        return self._groups[listed]


def dense(attribute: Any) -> Any:
    """Returns the values of a DenseElementsAttr as a NumPy array."""
    return np.array(attribute).reshape(attribute.type.shape)
