"""A per-device program as plain Python values, which are cheap to analyse and to reorder."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from jax.extend.mlir import ir

from pocketpod.compiler import ops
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
    is_interleaved: bool = False
    """Whether ops and loops put the replica classes before the last dimension, and not first."""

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

    @property
    def class_axis(self) -> int:
        return len(self.dims) - 1 if self.is_interleaved else 0

    @property
    def origin(self) -> "Var":
        """The value that this one is a broadcast, a reshape or a conversion of, or else itself."""
        node = self.producer
        is_copy = node and node.kind in ("broadcast_in_dim", "convert", "reshape")
        return node.operands[0].origin if node and is_copy else self

    @property
    def constant(self) -> float | None:
        """The number in all elements, if this value is a float constant that has only one."""
        node = self.origin.producer
        value = node.op.attributes["value"] if node and node.kind == "constant" else None
        if isinstance(value, ir.DenseFPElementsAttr) and value.is_splat:
            return float(ir.FloatAttr(value.get_splat_value()).value)
        return None

    def outgrows_loop(self, limit: int) -> bool:
        """Returns whether this is a loop's result that is above `limit` and its first value."""
        node = self.producer
        if node is None or node.kind != "while" or self.elements <= limit:
            return False
        return self.elements > node.operands[node.results.index(self)].elements

    def retype(self, dims: list[int], element: ir.Type) -> None:
        self.type, self.dims = ops.tensor(dims, element), dims


@dataclasses.dataclass(eq=False)
class Block:
    arguments: list[Var]
    nodes: list["Node"]
    results: list[Var]

    def walk(self) -> Iterator["Node"]:
        """Yields the nodes of this block and of all blocks in it."""
        for node in self.nodes:
            yield node
            for inner in node.blocks:
                yield from inner.walk()

    def free_variables(self) -> list[Var]:
        """Returns the values that the block uses from outside."""
        own = {*self.arguments, *(var for node in self.nodes for var in node.results)}
        used = (*(var for node in self.nodes for var in node.inputs), *self.results)
        return [var for var in dict.fromkeys(used) if var not in own]


@dataclasses.dataclass(eq=False)
class Node:
    op: ir.Operation
    kind: str
    """The op's name without "stablehlo.", or "exchange", "table", "kernel" or "opaque"."""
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
    free_variables: Sequence[Var] = ()
    """Takes the place of `captured` once the blocks have been rewritten."""

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    @classmethod
    def of_exchange(cls, op: ir.Operation, exchange: Exchange, operand: Var, result: Var) -> Self:
        return cls(op, "exchange", [operand], [result], exchange=exchange, needs_all_devices=True)

    @property
    def predicate(self) -> Var:
        """The value that decides which path a device takes through control flow."""
        return self.blocks[0].results[0] if self.kind == "while" else self.operands[0]

    @property
    def adds(self) -> bool:
        """Whether the region of a reduce or a scatter only adds its two arguments."""
        (body,) = self.blocks
        last = body.results[0].producer
        is_add = last is not None and last.kind == "add" and body.nodes == [last]
        return is_add and set(body.nodes[0].operands) == set(body.arguments)

    @property
    def overwrites(self) -> bool:
        """Whether the region of a scatter only returns the update."""
        (body,) = self.blocks
        return body.results == body.arguments[1:]

    @property
    def inputs(self) -> list[Var]:
        captured = (var for leaves in self.captured.values() for var in leaves)
        return [*self.operands, *captured, *self.free_variables]

    def become(self, exchange: Exchange, operand: Var) -> None:
        """Turns the node into an exchange with the same result."""
        self.kind, self.exchange, self.operands = "exchange", exchange, [operand]
        self.needs_all_devices = True

    def retype_op(self) -> None:
        """Replaces the op by a copy that fits the new types of the operands and the results."""
        op, first = ops.clone(self.op, []), self.results[0]
        for result, var in zip(op.results, self.results, strict=True):
            result.set_type(var.type)
        for region in op.regions:  # The region of a reduce or a scatter works on scalars.
            body = region.blocks[0]
            results = (result for inner in body.operations for result in inner.results)
            for value in (*body.arguments, *results):
                value.set_type(ops.tensor([], first.element))
        if self.kind == "dynamic_slice":
            op.attributes["slice_sizes"] = ops.numbers(first.dims)
        elif self.kind == "slice":
            limits = ir.DenseI64ArrayAttr(op.attributes["limit_indices"])
            op.attributes["limit_indices"] = ops.numbers(map(min, limits, self.operands[0].dims))
        self.op = op


def joint_classes(variables: Iterable[Var], start: ReplicaClasses) -> ReplicaClasses:
    for var in variables:
        start |= var.classes
    return start
