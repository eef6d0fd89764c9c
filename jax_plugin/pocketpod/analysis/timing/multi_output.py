"""Groups the steps that a TPU's compiler would run as one fusion with several results.

An elementwise op or a reduction joins the fusion that makes its operand, or one that reads the same
operand, so that the array crosses HBM once. The maximum of a softmax thus comes with the product
before it, while the sum, which needs all of the maximum, takes a pass of its own.
"""

import dataclasses
from collections.abc import Container, Sequence, Set

from pocketpod.analysis.fusion import Step
from pocketpod.analysis.graph import Op, Value

_NEVER_GROUPED = frozenset(
    """add-dependency after-all cholesky custom-call fft gather opt-barrier ragged-dot
    reduce-window rng rng-bit-generator scan scatter select-and-scatter sort to-host topk
    triangular-solve""".split()  # noqa: SIM905
)
_SHIFTS = frozenset(("concatenate", "pad", "reverse", "slice"))
_MAX_STEPS = 16


@dataclasses.dataclass(eq=False)
class _Group:
    steps: list[Step]
    depth: int
    """The length of the longest chain of groups that ends with this one."""
    is_open: bool
    has_product: bool


def group(
    steps: Sequence[Step],
    fusible: Container[Step],
    products: Set[Op],
    sources: dict[Value, Value],
) -> list[list[Step]]:
    """Returns the steps in groups, without the views that `sources` has.

    Only `fusible` steps share a group, and one with any of the `products` is the first of its own.
    """
    groups: list[_Group] = []
    makers: dict[Value, _Group] = {}
    readers: dict[Value, _Group] = {}
    for step in steps:
        results = step.op.results
        if step.op.kind == "constant" or (results and results[0] in sources):
            continue
        inputs = [sources.get(value, value) for value in step.inputs]
        is_open = step in fusible and step.op.kind not in _NEVER_GROUPED
        has_product, joined, streamed = not products.isdisjoint(step.fused), None, []
        if is_open and not has_product:
            streamed = [sources.get(value, value) for value in _streamed(step)]
            candidates = (each[v] for each in (makers, readers) for v in streamed if v in each)
            joined = next((g for g in candidates if _can_join(g, inputs, streamed, makers)), None)
        if joined:
            joined.steps.append(step)
        else:
            depth = 1 + max([0, *(makers[value].depth for value in inputs if value in makers)])
            groups.append(joined := _Group([step], depth, is_open, has_product))
        for value in results:
            makers[value] = joined
        for value in () if joined.has_product else streamed:
            readers[value] = joined
    return [each.steps for each in groups]


def _streamed(step: Step) -> list[Value]:
    """Returns the inputs of which the step reads each element once, as it goes along."""
    op = step.op
    whole = [value for value, read in step.read_bytes.items() if read == value.shape.bytes_on_chip]
    if op.kind == "dynamic-update-slice":
        size = op.operands[1].shape.size
    elif op.kind == "reduce":
        size = op.operands[0].shape.size
    else:
        size = max(value.shape.size for value in (*op.results, *whole))
    for each in step.fused:
        if each.kind in _SHIFTS and _largest(each) >= size:
            return []
    return [value for value in whole if value.shape.size == size > 1]


def _largest(op: Op) -> int:
    return max(value.shape.size for value in (*op.operands, *op.results))


def _can_join(
    group: _Group, inputs: list[Value], streamed: list[Value], makers: dict[Value, _Group]
) -> bool:
    """A step can join if it needs nothing that is ready only after the group has ended."""
    if not group.is_open or len(group.steps) >= _MAX_STEPS:
        return False
    for value in inputs:
        maker = makers.get(value)
        if maker is group:
            if value not in streamed or _is_finished_late(value):
                return False
        elif maker and maker.depth > group.depth:
            return False
    return True


def _is_finished_late(value: Value) -> bool:
    return value.op is not None and value.op.kind in ("reduce", "dynamic-update-slice")
