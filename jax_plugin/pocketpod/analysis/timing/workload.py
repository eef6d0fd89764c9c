"""Describes what each fusion of a block asks of a device, whatever its rates are."""

import dataclasses
import math
import sys
from collections.abc import Collection, Container, Sequence

from pocketpod import hlo
from pocketpod.analysis import fusion
from pocketpod.analysis.fusion import Step
from pocketpod.analysis.graph import Block, Op, Value
from pocketpod.analysis.timing import dots, expansions, multi_output, traffic, vector
from pocketpod.analysis.timing.products import Product
from pocketpod.analysis.timing.vector import VectorWork

_ONE_FLOP_FOR_EACH_RESULT = frozenset(
    """abs add and atan2 cbrt ceil clamp compare cosine divide erf exponential
    exponential-minus-one floor log log-plus-one logistic maximum minimum multiply negate not or
    power remainder round-nearest-afz round-nearest-even rsqrt select sign sine sqrt subtract tan
    tanh xor""".split()  # noqa: SIM905
)
_PRICED_ELSEWHERE = frozenset(
    """all-gather all-reduce all-to-all collective-broadcast collective-permute kernel
    ragged-all-to-all reduce-scatter to-device""".split()  # noqa: SIM905
)
# An array that is needed for more steps than this would crowd the others out of VMEM.
_SHORT_LIFE = 8


@dataclasses.dataclass(slots=True)
class Workload:
    """The work of one fusion."""

    flops: int = 0
    moved: dict[Value, int] = dataclasses.field(default_factory=dict)
    """The bytes that it reads of each input and writes of each result, counted once."""
    temporaries: Collection[Value] = ()
    """Those of them that live for only a few steps."""
    is_product: bool = False
    """Whether it multiplies a matrix, be that on the matrix units or by a vector."""
    product: Product | None = None
    product_flops: int = 0
    """The part of `flops` that `product` computes."""
    operand_bytes: tuple[float, float] = (0, 0)
    """The bytes that it takes to read each operand of `product` once."""
    revisited_bytes: float = 0
    """The further traffic of a product that runs in parts, as in a collective matmul."""
    is_ragged: bool = False
    sums_groups: bool = False
    """Whether a ragged product sums over the rows of each group, as a gradient of weights does."""
    relayout_bytes: int = 0
    """The traffic of the copies that only change a layout."""
    vector: VectorWork = dataclasses.field(default_factory=VectorWork)
    indices: int = 0
    """The slices that a gather or a scatter moves one by one."""
    table: Collection[Value] = ()
    """The array into which `indices` point, and the result of a scatter, which takes its place."""
    expansion: expansions.Expansion | None = None
    guess: str = ""
    """What this description leaves out or guesses, if anything."""
    is_scalar: bool = False
    """Whether all of it runs on the scalar unit."""


def of_block(
    block: Block, steps: Sequence[Step], apart: Container[str] = ()
) -> dict[Step, Workload]:
    """Returns the workload of each step that is no kernel, collective or control flow.

    A step is left out if it takes no time, or if an earlier step does its work in the same fusion.
    The steps whose instructions are named in `apart` share a fusion with no others.
    """
    busy = {
        step for step in steps if not _is_priced_elsewhere(step.op) and not traffic.is_free(step)
    }
    arithmetic = _Arithmetic(block)
    # No fusion reaches across a barrier, so its results count as values of their own.
    sources = fusion.views(step for step in steps if step.op.kind != "opt-barrier")
    fusible = {step for step in busy if step.op.instruction.name not in apart} if apart else busy
    groups = multi_output.group(steps, fusible, arithmetic.products.keys(), sources)

    made = {v: i for i, group in enumerate(groups) for step in group for v in step.op.results}
    # For each value, this has how many groups lie between its maker and its farthest reader.
    lives: dict[Value, int] = {}
    for position, group in enumerate(groups):
        for value in (sources.get(v, v) for step in group for v in step.inputs):
            if value in made:
                lives[value] = max(lives.get(value, 0), abs(position - made[value]))
    lives.update((sources.get(value, value), sys.maxsize) for value in block.results)
    inner = {value for value, life in lives.items() if life == 0}
    short_lived = {value for value in made if lives.get(value, 0) <= _SHORT_LIFE}

    workloads = {}
    for group in (group for group in groups if group[0] in busy):
        work = workloads[group[0]] = arithmetic.of(group)
        work.moved = _moved(group, sources, inner)
        work.temporaries = short_lived.intersection(work.moved)
        if group[0].op.kind in ("gather", "scatter"):
            _count_indices(work, group[0].op, sources)
    return workloads


def _is_priced_elsewhere(op: Op) -> bool:
    return bool(op.blocks) or op.kind in _PRICED_ELSEWHERE


def _moved(
    group: list[Step], sources: dict[Value, Value], inner: Container[Value]
) -> dict[Value, int]:
    """Returns a group's traffic. It does not write its `inner` values, which nothing else needs."""
    written: dict[Value, int] = {}
    moved: dict[Value, int] = {}
    for step in group:
        for value, size in traffic.reads(step).items():
            if (source := sources.get(value, value)) not in written:
                moved[source] = max(moved.get(source, 0), size)
        written |= traffic.writes(step)
    return moved | {value: size for value, size in written.items() if value not in inner}


class _Arithmetic:
    """Counts the work of each op of a block once, however many fusions compute it."""

    def __init__(self, block: Block) -> None:
        self.products: dict[Op, Product] = {}
        self._with_matrix: set[Op] = set()
        self._vector = vector.of_ops(block.ops)
        self._flops = {op: flops for op in self._vector if (flops := _flops(op))}
        for op in (op for op in block.ops if op.kind in fusion.DOTS):
            self._flops[op], product, has_matrix = dots.read(op)
            if has_matrix:
                self._with_matrix.add(op)
            if product:
                self.products[op] = product
            else:
                self._vector[op] = vector.of_dot(op, self._flops[op])

    def of(self, group: list[Step]) -> Workload:
        first, fused = group[0], [op for step in group for op in step.fused]
        expansion, ops = expansions.of(first.op), dict.fromkeys(fused)
        work = Workload(expansion=expansion, guess=expansion.guess if expansion else "")
        # This counts an op that two steps share twice, so that FLOPs do not depend on the grouping.
        work.flops = sum(filter(None, map(self._flops.get, fused)))
        parts = [*filter(None, map(self._vector.get, ops))]
        kinds = {op.kind for op in ops}
        if not kinds.isdisjoint(fusion.DOTS):  # A dot takes and gives any layout.
            work.is_product = not self._with_matrix.isdisjoint(ops)
            for dot in filter(self.products.__contains__, first.fused):
                self._add_product(work, dot, first)
        elif "transpose" in kinds or "reshape" in kinds:
            parts += (vector.relayout(op) for op in ops if op.kind == "transpose")
            work.relayout_bytes = sum(
                traffic.merged_lanes(op) for op in ops if op.kind == "reshape"
            )
        work.vector = parts[0] if len(parts) == 1 else vector.total(parts)
        work.is_scalar = not work.expansion and all(map(_is_scalar, ops))
        return work

    def _add_product(self, work: Workload, dot: Op, step: Step) -> None:
        work.product, work.product_flops = self.products[dot], self._flops[dot]
        lhs, rhs = (_stored_bytes(value, step) for value in dot.operands[:2])
        work.operand_bytes, work.is_ragged = (lhs, rhs), dot.kind == "ragged-dot"
        if (wide := work.product.lhs) in dots.EMULATED:
            work.guess = f"a product of {wide}, priced as one of float32 at the highest precision"
        if work.is_ragged:
            numbers = dot.instruction.ragged_dot_dimension_numbers
            work.sums_groups = hlo.has_result_for_each_group(numbers)
            work.relayout_bytes = traffic.transposed_weights(dot)


def _is_scalar(op: Op) -> bool:
    values = op.results if op.kind in ("slice", "dynamic-slice") else (*op.operands, *op.results)
    return all(value.shape.size <= 1 for value in values)


def _flops(op: Op) -> int:
    if op.kind in _ONE_FLOP_FOR_EACH_RESULT:
        return op.results[0].shape.size
    if op.kind in ("reduce", "reduce-window", "select-and-scatter"):
        return op.operands[0].shape.size
    return op.operands[-1].shape.size if op.kind == "scatter" else 0


def _stored_bytes(operand: Value, step: Step) -> float:
    """Returns the bytes that are read to compute a product's operand.

    They are at most the operand's own, since the compiler would otherwise store that.
    """
    pending, seen, size = [operand], {operand}, 0
    while pending:
        value = pending.pop()
        if value in step.read_bytes:
            size += step.read_bytes[value]
        elif value.op:
            pending += (new := set(value.op.operands) - seen)
            seen |= new
    return min(size, operand.shape.bytes)


def _count_indices(work: Workload, op: Op, sources: dict[Value, Value]) -> None:
    table = sources.get(op.operands[0], op.operands[0])
    work.table = (table,) if op.kind == "gather" else (table, *op.results)
    if op.kind == "gather":
        indices, numbers = op.operands[1], op.instruction.gather_dimension_numbers
    else:
        indices, numbers = op.operands[len(op.results)], op.instruction.scatter_dimension_numbers
    dims = indices.shape.dims
    work.indices = math.prod(n for i, n in enumerate(dims) if i != numbers.index_vector_dim)
