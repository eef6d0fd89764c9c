"""Finds each stored value's live range, and from those a block's peak of temporary memory.

Parameters and results belong to the caller, so they do not count. A result that aliases a parameter
counts for as long as that parameter is still in use.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

from pocketpod import hlo
from pocketpod.analysis import fusion
from pocketpod.analysis.fusion import Step
from pocketpod.analysis.graph import Block, Op, Value
from pocketpod.analysis.memory import schedule

_PROFILE_POINTS = 96


@dataclasses.dataclass(frozen=True)
class Usage:
    bytes: int = 0
    temporaries: Sequence[Value] = ()
    """The values that are live at the peak, which make up `bytes`."""
    host_bytes: int = 0
    host_results: Collection[int] = ()
    """The positions of the results that have been written to host memory."""
    thinly_updated: Collection[int] = ()
    """The positions of the results that a TPU would give another layout; see `_is_thin`."""
    profile: Sequence[int] = ()
    """The temporary memory from the first step to the last, with one iteration of each loop."""


def usage(entry: Block, donations: Mapping[int, int], on_host: Collection[int]) -> Usage:
    """Returns the temporary memory of a program, in the best of several schedules.

    `donations` maps results to the parameters that they alias. `on_host` has the positions of the
    parameters that are in host memory.
    """
    return _measure(entry, donations, on_host, has_fixed_layouts=True)


def _measure(
    block: Block,
    aliases: Mapping[int, int],
    on_host: Collection[int] = (),
    *,
    has_fixed_layouts: bool = False,
) -> Usage:
    steps = fusion.steps(block)
    measure_within = functools.cache(_measure_within)  # Calls share their blocks.
    nested = {op: measure_within(op.kind, *op.blocks) for op in block.ops if op.blocks}
    results = {
        value: block.parameters[aliases[i]] if i in aliases else None
        for i, value in enumerate(block.results)
    }
    runs = (
        _HeapSimulation(block, order, nested, aliases, on_host, has_fixed_layouts).usage()
        for order in schedule.orders(steps, results)
    )
    return min(runs, key=lambda run: run.bytes)


def _measure_within(kind: str, *blocks: Block) -> Usage:
    if kind != "while":
        return max((_measure(block, {}) for block in blocks), key=lambda run: run.bytes)
    body, condition = blocks
    changing = {i: i for i in range(len(body.results)) if not body.is_invariant(i)}
    inner, test = _measure(body, changing), _measure(condition, {})
    if test.bytes > inner.bytes:
        return dataclasses.replace(
            inner, bytes=test.bytes, temporaries=test.temporaries, profile=test.profile
        )
    return inner


@dataclasses.dataclass(eq=False, slots=True)
class _Buffer:
    """Memory that is in use from the step `first` through the step `last`."""

    value: Value
    first: int
    last: int
    is_writable: bool = True
    is_parameter: bool = False
    on_host: bool = False
    is_thinly_updated: bool = False
    overwritable: Collection["_Buffer"] = ()
    """The buffers that the step `first` could overwrite with this one."""


class _HeapSimulation:
    """Assigns buffers to the values of one schedule, in which a step may occur more than once."""

    def __init__(
        self,
        block: Block,
        order: list[Step],
        nested: Mapping[Op, Usage],
        aliases: Mapping[int, int],
        on_host: Collection[int],
        has_fixed_layouts: bool,
    ) -> None:
        self._block, self._order, self._nested, self._aliases = block, order, nested, aliases
        self._has_fixed_layouts = has_fixed_layouts
        self._results = set(block.results)
        self._last_uses, unread = self._find_last_uses()
        writable = set(aliases.values())
        self._parameters = [
            _Buffer(value, -1, unread.get(value, -1), i in writable, True, i in on_host)
            for i, value in enumerate(block.parameters)
        ]
        self._buffers = dict(zip(block.parameters, self._parameters, strict=True))
        self._temporaries: list[_Buffer] = []
        for now, step in enumerate(order):
            self._simulate(step, now)

    def _find_last_uses(self) -> tuple[list[list[int]], dict[Value, int]]:
        """Returns the last uses of each step's results, and those of the block's parameters."""
        last = dict.fromkeys(self._block.results, len(self._order))
        by_step: list[list[int]] = []
        for now in reversed(range(len(self._order))):
            step = self._order[now]
            by_step.append([last.pop(value, now) for value in step.op.results])
            for value in step.inputs:
                last.setdefault(value, now)
        return by_step[::-1], last

    def _simulate(self, step: Step, now: int) -> None:
        op, buffers = step.op, self._buffers
        reads = [buffers[value] for value in step.inputs]
        overwritable = [buffers[value] for value in step.overwritable]
        inner = self._nested.get(op, Usage())
        updated, is_read = fusion.updated_operands(op), set(step.inputs)
        if op.kind == "conditional":
            overwritable = reads
        # A buffer that a loop only reads cannot be reused for state that the loop changes.
        taken = {
            buffers[value]
            for i, value in enumerate(op.operands)
            if op.kind == "while" and op.blocks[0].is_invariant(i) and value in is_read
        }
        relayouts = []
        for i, (value, last) in enumerate(zip(op.results, self._last_uses[now], strict=True)):
            old = buffers[op.operands[i]] if i in updated and op.operands[i] in is_read else None
            if step.is_view or (op.kind == "to-device" and not reads[0].on_host):
                buffer = reads[i]
            elif old and (op.kind == "while" and op.blocks[0].is_invariant(i)):
                buffer = old
            else:
                spare = [old] if old else [] if value in self._results else overwritable
                buffer = self._reuse(spare, value, now, taken, is_update=old is not None)
                buffer.overwritable = buffer.overwritable or overwritable
                taken.add(buffer)
            buffer.last = max(buffer.last, last)
            buffers[value] = buffer

            is_update = op.kind == "dynamic-update-slice"
            if op.kind == "to-host" or i in inner.host_results:
                buffer.on_host = True
            buffer.on_host |= is_update and any(each.on_host for each in reads)
            buffer.is_thinly_updated |= i in inner.thinly_updated or (is_update and _is_thin(op))
            if self._has_fixed_layouts and i in inner.thinly_updated and old and old.is_parameter:
                relayouts.append(value)
        if relayouts:
            # Only the largest copy counts, since each further one can reuse the last one's source.
            largest = max(relayouts, key=lambda value: value.shape.bytes_on_chip)
            self._temporaries.append(_Buffer(largest, now, now))

    def _reuse(
        self, spare: list[_Buffer], value: Value, now: int, taken: set[_Buffer], *, is_update: bool
    ) -> _Buffer:
        """Returns a `spare` buffer that this step is the last to read, or else a new buffer."""
        for buffer in spare:
            is_free = buffer.is_writable and buffer.last == now and buffer not in taken
            is_alike = buffer.value.shape.bytes_on_chip == value.shape.bytes_on_chip
            if is_free and (is_update or (is_alike and not buffer.is_parameter)):
                return buffer
        is_constant = value.op is not None and value.op.kind == "constant"
        buffer = _Buffer(value, now, now, is_writable=not is_constant)
        if not is_constant:  # Constants are part of the program's code.
            self._temporaries.append(buffer)
        return buffer

    def usage(self) -> Usage:
        results = [self._buffers[value] for value in self._block.results]
        ends = {buffer: buffer.last for buffer in self._temporaries}
        for position, buffer in enumerate(results):
            if buffer in ends:
                ends[buffer] = min(ends[buffer], self._blocked_until(position, buffer))

        inner = [self._nested.get(step.op, Usage()) for step in self._order]
        held = self._profile(ends, [each.bytes for each in inner], on_host=False)
        peak = max(range(len(held)), key=held.__getitem__, default=None)
        if peak is None:
            return Usage()
        live = [b.value for b, end in ends.items() if b.first <= peak <= end and not b.on_host]
        return Usage(
            held[peak],
            [*live, *inner[peak].temporaries],
            max(self._profile(ends, [each.host_bytes for each in inner], on_host=True)),
            {i for i, buffer in enumerate(results) if buffer.on_host},
            {i for i, buffer in enumerate(results) if buffer.is_thinly_updated},
            _downsampled(
                [
                    total - nested.bytes + part
                    for total, nested in zip(held, inner, strict=True)
                    for part in nested.profile or (nested.bytes,)
                ]
            ),
        )

    def _blocked_until(self, position: int, result: _Buffer) -> int:
        """Returns the last step at which a result cannot yet be in its output buffer, or -1."""
        if position not in self._aliases:
            return -1
        occupant = self._parameters[self._aliases[position]]
        if occupant.last == result.first and occupant in result.overwritable:
            return -1
        return occupant.last

    def _profile(self, ends: dict[_Buffer, int], inner: list[int], *, on_host: bool) -> list[int]:
        changes = [0] * (len(inner) + 2)
        for buffer, end in ends.items():
            if buffer.on_host == on_host and end >= buffer.first:
                shape = buffer.value.shape
                size = shape.bytes if on_host else shape.bytes_on_chip
                changes[buffer.first] += size
                changes[end + 1] -= size
        return [*map(sum, zip(itertools.accumulate(changes), inner, strict=False))]


def _downsampled(profile: list[int]) -> list[int]:
    stride = -(-len(profile) // _PROFILE_POINTS)
    return [max(profile[i : i + stride]) for i in range(0, len(profile), stride)]


def _is_thin(update: Op) -> bool:
    """Returns whether an update writes single rows or columns of tiles, which a relayout avoids.

    A loop with such an update, as of a KV cache at one position, gets a layout in which it writes
    whole tiles. An argument's layout is fixed, so it is copied before the loop and again after it.
    """
    target: hlo.Shape = update.operands[0].shape
    part = update.operands[1].shape.dims
    is_cut = any(part[dim] == 1 < target.dims[dim] for dim in target.tiled_dims)
    return is_cut and sum(length > 1 for length in part) >= 2
