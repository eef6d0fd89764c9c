"""Estimates a program's temporary memory from how long its values live in XLA's schedule."""

import dataclasses
import itertools

from pocketpod import hlo

# Their result is their operand's memory, seen another way or updated in place.
_IN_PLACE = frozenset(
    ("add-dependency", "bitcast", "dynamic-update-slice", "opt-barrier", "scatter", "while")
)
# Their memory is the caller's or the program's.
_NOT_TEMPORARY = frozenset(("constant", "parameter"))
_CONTROL_FLOW = frozenset(("call", "conditional", "while"))


@dataclasses.dataclass(eq=False)
class _Allocation:
    """Memory that lives from step `first` of a computation's schedule through step `last`."""

    bytes: int
    first: int
    last: int


def temporary_bytes(module: hlo.Message) -> int:
    """The most that one device holds at once, without the program's arguments and results."""
    return _Liveness(module).peak(module.entry_computation_id)


class _Liveness:
    def __init__(self, module: hlo.Message) -> None:
        self._computations = {c.id: c for c in module.computations}
        self._sequences = module.schedule.sequences
        self._peaks: dict[int, int] = {}

    def peak(self, computation_id: int) -> int:
        if computation_id not in self._peaks:
            self._peaks[computation_id] = self._measure(self._computations[computation_id])
        return self._peaks[computation_id]

    def _measure(self, computation: hlo.Message) -> int:
        instructions = {_local(i.id): i for i in computation.instructions}
        order = [_local(i) for i in self._sequences[computation.id].instruction_ids]
        # For each instruction, the allocation behind each of its leaves.
        held: dict[int, list[_Allocation]] = {}
        nested = []
        for step, key in enumerate(order):
            instruction = instructions[key]
            operands = [_local(i) for i in instruction.operand_ids]
            if instruction.opcode == "get-tuple-element":
                held[key] = _element(instruction, instructions[operands[0]], held[operands[0]])
            else:
                held[key] = self._allocations(instruction, [held[i] for i in operands], step)
                for allocation in itertools.chain.from_iterable(held[i] for i in operands):
                    allocation.last = step
            called = (
                instruction.called_computation_ids if instruction.opcode in _CONTROL_FLOW else ()
            )
            nested.append(max(map(self.peak, called), default=0))

        changes = [0] * (len(order) + 1)
        results = set(held[_local(computation.root_id)])
        for allocation in set(itertools.chain.from_iterable(held.values())) - results:
            changes[allocation.first] += allocation.bytes
            changes[allocation.last + 1] -= allocation.bytes
        return max(map(sum, zip(itertools.accumulate(changes), nested, strict=False)))

    def _allocations(
        self, instruction: hlo.Message, operands: list[list[_Allocation]], step: int
    ) -> list[_Allocation]:
        if instruction.opcode == "tuple":
            return list(itertools.chain.from_iterable(operands))
        sizes = [leaf.bytes for leaf in hlo.leaves(instruction.shape)]
        reused = self._reused_operand(instruction)
        if reused is not None and len(operands[reused]) == len(sizes):
            return operands[reused]
        counts = instruction.opcode not in _NOT_TEMPORARY
        return [_Allocation(size if counts else 0, step, step) for size in sizes]

    def _reused_operand(self, instruction: hlo.Message) -> int | None:
        if instruction.opcode != "fusion":
            return 0 if instruction.opcode in _IN_PLACE else None
        fused = self._computations[instruction.called_computation_ids[0]]
        inner = {_local(i.id): i for i in fused.instructions}
        source, updates = inner[_local(fused.root_id)], False
        while source.opcode in _IN_PLACE:
            updates |= source.opcode != "bitcast"
            source = inner[_local(source.operand_ids[0])]
        return source.parameter_number if updates and source.opcode == "parameter" else None


def _element(
    instruction: hlo.Message, of: hlo.Message, leaves: list[_Allocation]
) -> list[_Allocation]:
    before = of.shape.tuple_shapes[: instruction.tuple_index]
    start = sum(_leaf_count(shape) for shape in before)
    return leaves[start : start + _leaf_count(instruction.shape)]


def _leaf_count(shape: hlo.Message) -> int:
    return sum(map(_leaf_count, shape.tuple_shapes)) if hlo.is_tuple(shape) else 1


def _local(instruction_id: int) -> int:
    """An instruction's number in its computation. Some references have the computation's above."""
    return instruction_id & 0xFFFFFFFF
