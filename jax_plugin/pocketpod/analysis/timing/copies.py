"""Finds the copies that XLA inserts, because a buffer can hold only one value at a time."""

import collections
from collections.abc import Collection, Container, Iterator, Mapping
from typing import NamedTuple

from pocketpod.analysis import fusion
from pocketpod.analysis.graph import Block, Op, Value

# A reader that is not found to follow an update within this many ops is taken to come before it.
_MAX_OPS_SEARCHED = 256


class Copies(NamedTuple):
    before: Mapping[Op, list[Value]]
    """Maps an op to the operands that are copied before it runs, since it would overwrite them."""
    results: Container[int]
    """The positions of the block's results that are copied into the buffer that returns them."""


def find(block: Block, read_only: Container[Value], in_place: Mapping[int, int] | None) -> Copies:
    """Returns a block's copies, given the parameters that it must not overwrite.

    `in_place` maps each result that takes a parameter's buffer to that parameter. It is None for a
    branch or a callee, whose results may be in any buffer.
    """
    sources = fusion.views(fusion.steps(block))
    returned = [sources.get(value, value) for value in block.results]
    results: set[int] = set()
    kept: set[Value] = set()
    for i, value in enumerate(returned):
        if in_place is not None and value.shape.dims:
            own = block.parameters[in_place[i]] if i in in_place else None
            if value is not own and (value.op is None or value in kept):
                results.add(i)
                continue
        kept.add(value)

    writers = collections.defaultdict(list)
    for op in block.ops:
        for value in _overwritten(op):
            if value.shape.dims:
                writers[sources.get(value, value)].append(op)
    before = collections.defaultdict(list)
    order = _Order(block, writers, sources)
    for value, (*earlier, last) in writers.items():
        is_needed = value in read_only or value in kept or order.is_read_after(value, last)
        for op in (*earlier, last) if is_needed else earlier:
            before[op].append(value)
    return Copies(before, results)


def _overwritten(op: Op) -> Iterator[Value]:
    """Yields the operands whose buffers become the op's results."""
    if op.kind == "conditional":
        inner = [value for block in op.blocks for value in block.parameters]
        ops = (each for block in op.blocks for each in block.ops)
        taken = {value for each in ops for value in _overwritten(each)}
        pairs = zip(op.operands[1:], inner, strict=True)
        yield from dict.fromkeys(outer for outer, value in pairs if value in taken)
    elif op.kind not in ("all-reduce", "sort"):  # These can write their result somewhere else.
        for i in fusion.updated_operands(op):
            if op.kind != "while" or not op.blocks[0].is_invariant(i):
                yield op.operands[i]


class _Order:
    """Says which reads must come after a write. The compiler puts all others before it."""

    def __init__(
        self, block: Block, written: Collection[Value], sources: Mapping[Value, Value]
    ) -> None:
        self._positions = {op: i for i, op in enumerate(block.ops)} if written else {}
        self._readers = collections.defaultdict(list)
        for op in self._positions:
            for value in op.operands:
                if (source := sources.get(value, value)) in written:
                    self._readers[source].append(op)

    def is_read_after(self, value: Value, writer: Op) -> bool:
        start = self._positions[writer]
        pending = [op for op in self._readers[value] if self._positions[op] > start]
        seen = set(pending)
        while pending and len(seen) < _MAX_OPS_SEARCHED:
            for source in (each.op for each in pending.pop().operands):
                if source is writer:
                    return True
                if source and source not in seen and self._positions[source] > start:
                    seen.add(source)
                    pending.append(source)
        return False
