"""Infers each value's replica classes: the sets of devices on which it is sure to be the same."""

from collections.abc import Iterable, Sequence

from pocketpod.compiler.replica_classes import ReplicaClasses
from pocketpod.executors.fold.graph import CONTROL_FLOW, Block, Node, Var, joint_classes

# Iteration to a fixed point is cut short, since a loop that shifts values along a line of devices
# could split off one more class each time.
_MAX_EXTRA_ITERATIONS = 16


def infer(block: Block, devices: int) -> None:
    """Infers the classes of the block's values from those of its arguments."""
    replicated = ReplicaClasses.replicated(devices)
    for node in block.walk():
        for var in (*node.results, *(var for inner in node.blocks for var in inner.arguments)):
            var.classes = replicated
    _Inference(devices).block(block)


class _Inference:
    """Classes are only ever refined, so an inner loop resumes from its previous fixed point."""

    def __init__(self, devices: int) -> None:
        self._replicated, self._varying = (
            ReplicaClasses.replicated(devices),
            ReplicaClasses.varying(devices),
        )

    def block(self, block: Block) -> None:
        for node in block.nodes:
            _refine(node.results, self._results(node))

    def _results(self, node: Node) -> Sequence[ReplicaClasses]:
        if node.exchange is not None:
            return [node.exchange.classes(node.operands[0].classes)]
        if node.table is not None:
            return [ReplicaClasses.from_labels(node.table)]
        if node.kind == "optimization_barrier":
            return [var.classes for var in node.operands]
        if node.kind in CONTROL_FLOW:
            return self._loop(node) if node.kind == "while" else self._branches(node)
        classes = (
            self._varying if node.has_effects else joint_classes(node.inputs, self._replicated)
        )
        return [classes] * len(node.results)

    def _branches(self, node: Node) -> list[ReplicaClasses]:
        for branch in node.blocks:
            self.block(branch)
        alternatives = zip(*(branch.results for branch in node.blocks), strict=True)
        return [joint_classes(results, node.operands[0].classes) for results in alternatives]

    def _loop(self, node: Node) -> list[ReplicaClasses]:
        condition, body = node.blocks
        _refine(body.arguments, [var.classes for var in node.operands])
        rounds = 0
        while True:
            before = [var.classes for var in body.arguments]
            _refine(condition.arguments, before)
            self.block(condition)
            self.block(body)
            # Devices that leave the loop at different times end with different values.
            after = [
                old.classes
                if new is old
                else old.classes | new.classes | condition.results[0].classes
                for old, new in zip(body.arguments, body.results, strict=True)
            ]
            if (rounds := rounds + 1) > _MAX_EXTRA_ITERATIONS + len(after):
                after = [a if a == b else self._varying for a, b in zip(after, before, strict=True)]
            _refine(body.arguments, after)
            if [var.classes for var in body.arguments] == before:
                return before


def _refine(variables: Iterable[Var], classes: Iterable[ReplicaClasses]) -> None:
    for var, finer in zip(variables, classes, strict=True):
        if not var.is_token:  # One token orders the effects of all devices.
            var.classes |= finer
