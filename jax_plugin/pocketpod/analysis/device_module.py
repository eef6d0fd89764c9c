"""The HLO module that each device of a program runs, with its parameters and results."""

import dataclasses
from collections.abc import Mapping, Sequence

from pocketpod import _native, hlo


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """A parameter or a result. It mirrors ArraySpec in xla_plugin/runtime/engine.h."""

    shape: hlo.Shape
    """The shape of one device's shard."""
    global_dims: tuple[int, ...]
    memory_kind: str
    name: str
    donated: bool = False
    layout_id: int = -1
    """The executor sets this field and the next two, which say how it stores the array."""
    tiling: _native.Tiling | None = None
    skipped: bool = False


@dataclasses.dataclass(frozen=True)
class DeviceModule:
    """A module after partitioning: either the partitioned view, or what XLA:CPU has compiled."""

    hlo_module_with_config: bytes
    parameters: Sequence[ArraySpec]
    results: Sequence[ArraySpec]
    parameter_shardings: Sequence[bytes]
    """The shardings of parameters and results are serialized OpSharding messages."""
    result_shardings: Sequence[bytes]
    donations: Mapping[int, int]
    """Maps each result that takes over a parameter's memory to the index of that parameter."""

    def proto(self) -> hlo.Message:
        """Returns the HloModuleProto."""
        return hlo.from_config(self.hlo_module_with_config)

    def serialized_proto(self) -> bytes:
        return bytes(self.proto().SerializeToString())
