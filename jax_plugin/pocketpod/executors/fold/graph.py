"""A per-device program as plain Python values, which are cheap to analyse and to reorder."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import Indices, ReplicaClasses
from pocketpod.executors.fold.exchanges import Exchange

CONTROL_FLOW = frozenset(("case", "if", "while"))


@dataclasses.dataclass(eq=False)
class Var:
    """An array or a token, of which every device has a shard."""

    type: Any
    classes: ReplicaClasses
    """All devices start in one class, which `replication_analysis.infer` refines."""
    producer: "Node | None" = None

    @functools.cached_property
    def is_token(self) -> bool:
        return not isinstance(self.type, ir.RankedTensorType)

    @functools.cached_property
    def dims(self) -> list[int]:
        return [] if self.is_token else list(self.type.shape)

    @property
    def element(self) -> ir.Type:
        element: ir.Type = self.type.element_type
        return element

    @property
    def elements(self) -> int:
        """The number of elements that it takes to store one shard for each replica class."""
        return math.prod(self.dims) * self.classes.count


@dataclasses.dataclass(eq=False)
class Block:
    arguments: list[Var]
    nodes: list["Node"]
    results: list[Var]


@dataclasses.dataclass(eq=False)
class Node:
    op: ir.Operation
    kind: str
    """The op's name without "stablehlo.", or "exchange", "table" or "kernel"."""
    operands: Sequence[Var]
    results: Sequence[Var]
    captured: Mapping[Value, Sequence[Var]] = dataclasses.field(default_factory=dict)
    """The values that the op's regions use from outside."""
    blocks: Sequence[Block] = ()
    exchange: Exchange | None = None
    table: Indices | None = None
    """Each device's result, if that is an integer that follows from the device's index."""
    needs_all_devices: bool = False
    """Whether the op, or any op nested in it, cannot run for one device at a time."""
    has_effects: bool = False
    """Whether the op must run for every device, even for those that hold the same values."""

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    @property
    def inputs(self) -> list[Var]:
        return [*self.operands, *(var for leaves in self.captured.values() for var in leaves)]


def joint_classes(variables: Iterable[Var], start: ReplicaClasses) -> ReplicaClasses:
    for var in variables:
        start |= var.classes
    return start
