"""Predicts which values a TPU would store, and which it would compute inside a fusion.

Its compiler fuses elementwise ops and data movement into their consumers, dots included, and a dot
into the elementwise ops that follow it. It duplicates an op into several fusions if that reads no
more than storing the result would.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterable

from pocketpod.analysis.graph import Block, Op, Value

_FUSED_DOTS = frozenset(("convolution", "dot"))
# On a TPU, a ragged dot becomes a Mosaic kernel, which reads and writes whole arrays.
DOTS = _FUSED_DOTS | {"ragged-dot"}
IN_PLACE = frozenset(("all-reduce", "dynamic-update-slice", "scatter", "sort", "while"))
_RESHAPES = frozenset(("bitcast", "reshape"))
_DOT_EPILOGUES = _RESHAPES | {"convert", "transpose"}
_GENERATORS = frozenset(("broadcast", "constant", "iota"))
_SLICES = frozenset(("dynamic-slice", "slice"))
_MOVES = _SLICES | {"concatenate", "pad", "reverse", "transpose"}
_LAST_IN_A_FUSION = _FUSED_DOTS | {"dynamic-update-slice", "reduce", "reduce-window", "to-host"}
_UNFUSED = frozenset(
    """add-dependency after-all all-gather all-reduce all-to-all call cholesky
    collective-broadcast collective-permute conditional custom-call fft gather kernel
    opt-barrier ragged-all-to-all ragged-dot reduce-scatter rng rng-bit-generator scan
    scatter select-and-scatter sort to-device topk triangular-solve while""".split()  # noqa: SIM905
)
_RESTRICTS_OPERANDS = _UNFUSED | IN_PLACE
# Every other opcode, including any that XLA adds, counts as elementwise.
_NOT_ELEMENTWISE = _GENERATORS | _MOVES | _LAST_IN_A_FUSION | _UNFUSED

# This limit keeps the work linear in the program's size. The compiler has a similar one.
_MAX_DUPLICATES = 8


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One step of a block's schedule: an op whose results are stored, and the ops fused into it."""

    op: Op
    inputs: list[Value]
    """The stored values that the step reads."""
    overwritable: list[Value]
    """The inputs of which the step reads only the element that it is about to write."""
    fused: list[Op]
    """All of the step's ops, including `op`."""
    read_bytes: dict[Value, int]
    """The number of bytes that the step reads of each input."""
    is_view: bool
    """Whether the results are only views of the inputs, and so take no memory."""


# The memory estimate, the timeline and the findings all ask for the steps of the same blocks.
_steps = weakref.WeakKeyDictionary[Block, list[Step]]()


def steps(block: Block) -> list[Step]:
    """Fuses the block's ops, and returns the steps in the block's order."""
    if (known := _steps.get(block)) is None:
        planner = _FusionPlanner(block)
        known = _steps[block] = [planner.step(op) for op in block.ops if op in planner.stored]
    return list(known)


def views(steps: Iterable[Step]) -> dict[Value, Value]:
    """Maps each result that is only another name for a buffer to the value that is stored there."""
    sources: dict[Value, Value] = {}
    for step in steps:
        if step.is_view:
            for old, new in zip(step.inputs, step.op.results, strict=False):
                sources[new] = sources.get(old, old)
    return sources


def updated_operands(op: Op) -> range:
    """Returns the positions of the operands that the op updates in place, as its first results."""
    if op.kind == "kernel":
        return range(len(op.instruction.output_operand_aliasing))
    return range(min(len(op.results), len(op.operands)) if op.kind in IN_PLACE else 0)


class _FusionPlanner:
    def __init__(self, block: Block) -> None:
        self.stored = {value.op for value in block.results}
        for op in block.ops:
            if op.kind == "concatenate":
                self.stored.update(_misaligned_slices(op))
        self._cheap = self._find_cheap(block.ops)
        self._separate_dots(block.ops)
        self._choose(block.ops)

    def _find_cheap(self, ops: list[Op]) -> dict[Op | None, set[Value]]:
        """Maps each op that can be duplicated at no cost to the large values that it reads."""
        cheap: dict[Op | None, set[Value]] = {}
        for op in filter(_is_fusible, ops):
            reads: set[Value] = set()
            if op.kind not in _GENERATORS:
                size = 0 if op.kind in _MOVES else op.results[0].shape.size
                for value in op.operands:
                    if value.shape.size >= size:
                        reads.update(cheap.get(value.op, (value,)))
                if reads and op.kind in _MOVES:
                    reads = {op.results[0]}  # The same array at another offset is another read.
            if not reads or sum([v.shape.bits for v in reads]) <= op.results[0].shape.bits:
                cheap[op] = reads
        return cheap

    def _separate_dots(self, ops: list[Op]) -> None:
        """Splits a sum of many dots into a chain of fusions, each of which adds one dot."""
        dots: set[Op | None] = set()
        sums: set[Op | None] = set()
        for op in ops:
            if op.kind != "add" and op.kind not in _FUSED_DOTS and op.kind not in _DOT_EPILOGUES:
                continue
            sources = {value.op for value in op.operands}
            if op.kind in _FUSED_DOTS or (op.kind in _DOT_EPILOGUES and sources <= dots):
                dots.add(op)
            elif op.kind == "add" and not sources.isdisjoint(dots):
                self.stored |= sources & sums
                sums.add(op)
            elif op.kind == "add" and sources <= sums:
                self.stored |= sources
                sums.add(op)

    def _choose(self, ops: list[Op]) -> None:
        # For each op, this has the roots of the fusions that compute it.
        consumers: dict[Op | None, set[Op]] = collections.defaultdict(set)
        # For each op, this counts the shifted offsets at which those fusions read it.
        moves: dict[Op | None, int] = collections.defaultdict(int)
        with_dot: set[Op] = set()
        for op in reversed(ops):
            own = consumers.pop(op, set())
            if op.kind in _FUSED_DOTS:
                if op in self.stored or len(own) != 1 or own <= with_dot or moves[op] > 1:
                    self.stored.add(op)
                with_dot.update((op,) if op in self.stored else own)
            elif op.kind not in _GENERATORS:
                repeats = max(len(own), moves[op])
                if not _is_fusible(op) or repeats > (_MAX_DUPLICATES if op in self._cheap else 1):
                    self.stored.add(op)

            is_move, is_plain = op.kind in _MOVES, op.kind not in _RESTRICTS_OPERANDS
            offsets = max(is_move, moves[op])
            if op in self.stored:
                own, offsets = own | {op} if op.kind in _GENERATORS else {op}, is_move
            for position, value in enumerate(op.operands):
                if is_plain or _can_fuse_operand(op, position):
                    consumers[value.op] |= own
                    if offsets:
                        moves[value.op] = max(moves[value.op] + is_move, offsets)
                else:
                    self.stored.add(value.op)

    def step(self, root: Op) -> Step:
        if root.kind == "opt-barrier":
            return Step(root, root.operands, [], [root], {}, is_view=True)
        # For each stored value, this says whether all paths to it are elementwise.
        inputs: dict[Value, bool] = {}
        read: dict[Value, int] = {}
        fused = {root: None}
        pending, seen = [(root, True)], set()
        while pending:
            op, is_aligned = pending.pop()
            is_aligned &= op.kind not in _NOT_ELEMENTWISE
            for position, value in enumerate(op.operands):
                if value.op is None or (
                    value.op in self.stored
                    and not (_is_generated(value) and _can_fuse_operand(op, position))
                ):
                    inputs[value] = inputs.get(value, True) and is_aligned
                    is_partial = position == 0 and (op.kind in _SLICES or op.kind == "gather")
                    part = (op.results[0] if is_partial else value).shape.bytes_on_chip
                    read[value] = max(read.get(value, 0), part)
                elif (visit := (value.op, is_aligned)) not in seen:
                    seen.add(visit)
                    pending.append(visit)
                    fused[value.op] = None
        overwritable = [value for value, is_aligned in inputs.items() if is_aligned]
        is_view = all(op.kind in _RESHAPES for op in fused)
        return Step(root, [*inputs], overwritable, [*fused], read, is_view)


def _is_fusible(op: Op) -> bool:
    """Returns whether `op` can be fused into its consumers."""
    is_last = op.kind in _UNFUSED or op.kind in _LAST_IN_A_FUSION
    return bool(op.results) and not is_last and not _is_reduce_scatter(op)


def _misaligned_slices(op: Op) -> list[Op]:
    """Returns the slices that a concatenation joins within a tile, as `jnp.roll` does.

    A TPU does not shift an array twice in one fusion, so it stores such slices first.
    """
    (dim,), shape = op.instruction.dimensions, op.results[0].shape
    slices = [value.op for value in op.operands if value.op and value.op.kind == "slice"]
    if not slices or dim not in shape.tiled_dims:
        return []
    tile = shape.layout_on_chip.tiles[0][shape.tiled_dims.index(dim) - len(shape.tiled_dims)]
    return slices if any(value.shape.dims[dim] % tile for value in op.operands[:-1]) else []


def _is_generated(value: Value) -> bool:
    return value.op is not None and value.op.kind in _GENERATORS


def _can_fuse_operand(op: Op, position: int) -> bool:
    """Returns whether `op` can fuse that operand. If it overwrites it, only a generator fuses."""
    if position in updated_operands(op):
        return _is_generated(op.operands[position])
    return op.kind not in _UNFUSED


def _is_reduce_scatter(op: Op) -> bool:
    """Returns whether `op` slices an all-reduce, which is how XLA:CPU writes a reduce-scatter."""
    source = op.operands[0].op if op.kind == "dynamic-slice" else None
    return source is not None and source.kind == "all-reduce"
