"""Finds out whether a device runs an op, and through which calls main reaches it.

No device runs what is under `compute_on("device_host")`, or in a branch that is never taken. A
function that was exported for several platforms has such a branch for each of the others.
"""

import functools
from typing import Any

from jax.extend.mlir import ir

from pocketpod.compiler import locations, stablehlo

_CASE, _FUNCTION = "stablehlo.case", "func.func"


class DevicePaths:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._known: dict[ir.Operation, list[ir.Operation] | None] = {}

    def to(self, op: ir.Operation) -> list[ir.Operation] | None:
        """Returns the calls that lead to `op` and then `op`, or None if no device runs it."""
        outer: Any = op
        while outer.name != _FUNCTION:
            if stablehlo.is_on_the_host(outer) or self._is_in_untaken_branch(outer):
                return None
            outer = outer.parent
        if outer not in self._known:
            # Main has no callers, and neither has a function that only a custom call names.
            callers = self._callers[outer]
            self._known[outer] = next(filter(None, map(self.to, callers)), None) if callers else []
        calls = self._known[outer]
        return None if calls is None else [*calls, op]

    @functools.cached_property
    def _callers(self) -> dict[ir.Operation | None, list[ir.Operation]]:
        return stablehlo.callers(self._module)

    def _is_in_untaken_branch(self, op: Any) -> bool:
        taken = self._taken_branch(op.parent) if op.parent.name == _CASE else None
        return taken is not None and taken != op.block

    def _taken_branch(self, case: Any) -> Any:
        index, branches = self._constant(case.operands[0]), case.regions
        if index is None:
            return None
        return branches[index if 0 <= index < len(branches) else len(branches) - 1].blocks[0]

    def _constant(self, value: Any) -> int | None:
        """Returns an index that is a constant, or is handed on from one by calls and cases."""
        if isinstance(value.owner, ir.Block):
            calls = self._callers[value.owner.owner.operation]
            position = ir.BlockArgument(value).arg_number
            given = {self._constant(call.operands[position]) for call in calls}
            return given.pop() if len(given) == 1 else None
        op = value.owner.operation
        if op.name == "stablehlo.constant":
            return int(ir.DenseIntElementsAttr(op.attributes["value"])[0])
        if op.name == _CASE and (taken := self._taken_branch(op)) is not None:
            returned = stablehlo.terminator_of(taken).operands
            return self._constant(returned[ir.OpResult(value).result_number])
        return None


def lines_on_the_host(module: ir.Module) -> list[str]:
    """Returns the source lines of the ops that are under `compute_on("device_host")`."""
    lines = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if stablehlo.is_on_the_host(op):
            lines.append(locations.line_in([op]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return [*dict.fromkeys(filter(None, lines))] or lines[:1]
