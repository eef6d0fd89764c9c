"""Which values a TPU would store, and which it would compute on the way to others.

Its compiler fuses elementwise ops and data movement into whatever reads them, products included,
and a product into the elementwise ops that follow it. It repeats an op in several fusions where
that reads no more than storing the result would.
"""

import collections
import dataclasses

from pocketpod.analysis.graph import Block, Op, Value

_ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan2 atanh bitcast-convert cbrt ceil clamp compare
    complex convert cosh cosine count-leading-zeros divide erf exponential exponential-minus-one
    floor hash imag is-finite log log-plus-one logistic map maximum minimum multiply negate not
    or popcnt power real reduce-precision remainder round-nearest-afz round-nearest-even rsqrt
    select shift-left shift-right-arithmetic shift-right-logical sign sine sinh sqrt
    stochastic-convert subtract tan tanh xor""".split()  # noqa: SIM905
)
_RESHAPES = frozenset(("bitcast", "reshape"))
_SOURCES = frozenset(("broadcast", "constant", "iota"))
_MOVES = frozenset(("concatenate", "dynamic-slice", "pad", "reverse", "slice", "transpose"))
_FUSIBLE = _ELEMENTWISE | _RESHAPES | _SOURCES | _MOVES
PRODUCTS = frozenset(("convolution", "dot", "ragged-dot"))
_CONSUMERS = _FUSIBLE | PRODUCTS | {"dynamic-update-slice", "reduce", "reduce-window", "to-host"}

# Keeps the work linear in the program's size. The compiler has such a limit for its own sake.
_MOST_REPEATS = 8


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """An op whose results are stored, with all that is fused into it."""

    op: Op
    inputs: list[Value]
    """The stored values that it reads."""
    overwritable: list[Value]
    """Those of them that it reads only at the element that it is about to write."""
    is_view: bool
    """Whether its results are its inputs, seen another way."""
    has_product: bool


def steps(block: Block) -> list[Step]:
    """In the block's order."""
    fusions = _Fusions(block)
    return [fusions.step(op) for op in block.ops if op in fusions.stored]


def updated_operands(op: Op) -> range:
    """The operands that become the op's results where they lie, in that order."""
    in_place = ("all-reduce", "dynamic-update-slice", "scatter", "sort", "while")
    return range(min(len(op.results), len(op.operands)) if op.kind in in_place else 0)


class _Fusions:
    def __init__(self, block: Block) -> None:
        self._generated: set[Op] = set()
        self._cheap = self._find_cheap(block.ops)
        self.stored = {value.op for value in block.results}
        self._choose(block.ops)

    def _find_cheap(self, ops: list[Op]) -> dict[Op | None, set[Value]]:
        """Ops that can be repeated for nothing, each with the large values that that reads."""
        cheap: dict[Op | None, set[Value]] = {}
        for op in ops:
            if op.kind not in _FUSIBLE or _is_reduce_scatter(op):
                continue
            size = max(value.shape.size for value in op.results)
            reads: set[Value] = set()
            for value in op.operands:
                if value.shape.size >= size and op.kind != "broadcast":
                    reads |= cheap.get(value.op, {value})
            if sum(value.shape.bits for value in reads) <= max(v.shape.bits for v in op.results):
                cheap[op] = reads
            if op.kind in _SOURCES:
                self._generated.add(op)
        return cheap

    def _choose(self, ops: list[Op]) -> None:
        # For each op, the stored ones that it is computed in.
        homes: dict[Op | None, set[Op]] = collections.defaultdict(set)
        with_product: set[Op] = set()
        for op in reversed(ops):
            own = homes.pop(op, set())
            if op in self._generated:
                pass
            elif op.kind in PRODUCTS:
                if op in self.stored or len(own) != 1 or own <= with_product:
                    self.stored.add(op)
                with_product.update((op,) if op in self.stored else own)
            elif (
                op.kind not in _FUSIBLE
                or _is_reduce_scatter(op)
                or len(own) > (_MOST_REPEATS if op in self._cheap else 1)
            ):
                self.stored.add(op)

            if op in self.stored:
                own = own | {op} if op in self._generated else {op}
            updated = updated_operands(op)
            for position, value in enumerate(op.operands):
                # What is about to be overwritten is generated anew each time, right where it goes.
                if position in updated:
                    is_fused = value.op in self._generated
                else:
                    is_fused = op.kind in _CONSUMERS
                if is_fused:
                    homes[value.op] |= own
                else:
                    self.stored.add(value.op)

    def step(self, root: Op) -> Step:
        # For each stored value, whether all ways to it are elementwise.
        inputs: dict[Value, bool] = {}
        kinds = set()
        pending, seen = [(root, True)], set()
        while pending:
            op, is_aligned = pending.pop()
            kinds.add(op.kind)
            is_aligned &= op.kind in _ELEMENTWISE or op.kind in _RESHAPES
            takes_generated = op.kind in _CONSUMERS
            updated = updated_operands(op)
            for position, value in enumerate(op.operands):
                is_fresh = value.op in self._generated and (takes_generated or position in updated)
                if value.op is None or (value.op in self.stored and not is_fresh):
                    inputs[value] = inputs.get(value, True) and is_aligned
                elif (way := (value.op, is_aligned)) not in seen:
                    seen.add(way)
                    pending.append(way)
        if root.kind == "opt-barrier":
            return Step(root, root.operands, [], is_view=True, has_product=False)
        return Step(
            root,
            [*inputs],
            [value for value, is_aligned in inputs.items() if is_aligned],
            is_view=kinds <= _RESHAPES,
            has_product=not kinds.isdisjoint(PRODUCTS),
        )


def _is_reduce_scatter(op: Op) -> bool:
    """XLA:CPU's partitioner writes one as an all-reduce of which each device takes a slice."""
    source = op.operands[0].op if op.kind == "dynamic-slice" else None
    return source is not None and source.kind == "all-reduce"
