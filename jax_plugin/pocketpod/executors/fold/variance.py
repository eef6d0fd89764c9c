"""Finds the slots of every value: the devices on which it is sure to be the same."""

from collections.abc import Iterable, Sequence

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold import early_sums
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var, joint_slots

# A loop that shifts values along a line of devices could split off one more in each round.
_ROUNDS_BEFORE_GIVING_UP = 16


def infer(block: Block, devices: int, batch_limit: int) -> None:
    """Refines the slots of all in `block`, from those of its arguments. It may move psums."""
    _Inference(devices).block(block)
    while early_sums.move(block, batch_limit):
        _forget(block, ReplicaClasses.one(devices))
        _Inference(devices).block(block)


def _forget(block: Block, one: ReplicaClasses) -> None:
    for node in block.nodes:
        for var in (*node.results, *(var for inner in node.blocks for var in inner.arguments)):
            var.slots = one
        for inner in node.blocks:
            _forget(inner, one)


class _Inference:
    """Slots are only ever refined, so an inner loop starts from what it found the last time."""

    def __init__(self, devices: int) -> None:
        self._one, self._each = ReplicaClasses.one(devices), ReplicaClasses.each(devices)

    def block(self, block: Block) -> None:
        for node in block.nodes:
            _refine(node.results, self._results(node))

    def _results(self, node: Node) -> Sequence[ReplicaClasses]:
        if node.exchange is not None:
            return [node.exchange.slots(node.operands[0].slots)]
        if node.table is not None:
            return [ReplicaClasses.by(node.table)]
        if node.kind == "optimization_barrier":
            return [var.slots for var in node.operands]
        if node.kind in CONTROL_FLOW:
            return self._loop(node) if node.kind == "while" else self._branches(node)
        slots = self._each if node.has_effects else joint_slots(node.inputs, self._one)
        return [slots] * len(node.results)

    def _branches(self, node: Node) -> list[ReplicaClasses]:
        for branch in node.blocks:
            self.block(branch)
        alternatives = zip(*(branch.results for branch in node.blocks), strict=True)
        return [joint_slots(results, node.operands[0].slots) for results in alternatives]

    def _loop(self, node: Node) -> list[ReplicaClasses]:
        condition, body = node.blocks
        _refine(body.arguments, [var.slots for var in node.operands])
        rounds = 0
        while True:
            before = [var.slots for var in body.arguments]
            _refine(condition.arguments, before)
            self.block(condition)
            self.block(body)
            # Devices that leave the loop at different times end with different values.
            after = [
                old.slots if new is old else old.slots | new.slots | condition.results[0].slots
                for old, new in zip(body.arguments, body.results, strict=True)
            ]
            if (rounds := rounds + 1) > _ROUNDS_BEFORE_GIVING_UP + len(after):
                after = [a if a == b else self._each for a, b in zip(after, before, strict=True)]
            _refine(body.arguments, after)
            if [var.slots for var in body.arguments] == before:
                return before


def _refine(variables: Iterable[Var], slots: Iterable[ReplicaClasses]) -> None:
    for var, finer in zip(variables, slots, strict=True):
        if not var.is_token:  # One token orders the effects of all devices.
            var.slots |= finer
