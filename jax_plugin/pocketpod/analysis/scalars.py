"""Evaluates integers that follow from constants and a device's index: loop bounds and offsets."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from pocketpod.analysis.graph import Op, Value

Known = npt.NDArray[np.int64]
"""A value's elements, in a row for each device, or in a single row if all devices agree."""

_MAX_DEPTH = 64
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": operator.mul,
    "negate": operator.neg,
    "remainder": np.fmod,
    "select": np.where,
    "shift-left": operator.lshift,
    "shift-right-logical": operator.rshift,
    "subtract": operator.sub,
    **dict.fromkeys(("bitcast", "convert", "reshape"), lambda x: x),
}
_COMPARISONS = {
    "EQ": operator.eq,
    "GE": operator.ge,
    "GT": operator.gt,
    "LE": operator.le,
    "LT": operator.lt,
    "NE": operator.ne,
}
_MIRRORED = {"GE": "LE", "GT": "LT", "LE": "GE", "LT": "GT"}


class ScalarEvaluator:
    """Evaluates the integers of one program, and caches them."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._known: dict[Value, Known | None] = {}
        self._outer: dict[Value, Value] = {}

    def enter(self, parameters: Mapping[Value, Value]) -> None:
        """Declares that each of a block's `parameters` always equals the given outer value."""
        self._outer.update(parameters)

    def of(self, value: Value, depth: int = 0) -> Known | None:
        """Returns the value on each device, or None if it depends on data."""
        while value in self._outer:
            value = self._outer[value]
        if value not in self._known:
            is_integer = value.shape.element_type[0] in "su" or value.shape.element_type == "pred"
            is_small = value.shape.size <= max(self._devices, _MAX_DEPTH)
            if value.op is None or not is_integer or not is_small or depth > _MAX_DEPTH:
                return None
            with np.errstate(all="ignore"):
                self._known[value] = self._compute(value.op, depth + 1)
        return self._known[value]

    def _compute(self, op: Op, depth: int) -> Known | None:
        if op.kind == "constant":
            literal = op.instruction.literal
            listed = literal.s32s or literal.u32s or literal.s64s or literal.preds
            return np.array([listed], np.int64) if listed else None
        if op.kind == "partition-id":
            return np.arange(self._devices, dtype=np.int64)[:, None]
        if op.kind not in _ELEMENTWISE and op.kind not in ("compare", "dynamic-slice"):
            return None
        operands: list[Known] = []
        for value in op.operands:
            if (known := self.of(value, depth)) is None:
                return None
            operands.append(known)
        if op.kind == "dynamic-slice":  # The partitioner looks a device's offset up in a table.
            if len(operands) != 2 or op.results[0].shape.size != 1 or len(operands[0]) != 1:
                return None
            return np.take(operands[0][0], operands[1], mode="clip")
        if op.results[0].shape.size != 1:
            return None
        rule = _ELEMENTWISE.get(op.kind) or _COMPARISONS[op.instruction.comparison_direction]
        return np.asarray(rule(*operands), np.int64)

    def trip_count(self, loop: Op) -> int | None:
        """Returns the largest trip count of any device, or None unless a counter meets a bound."""
        body, condition = loop.blocks
        test = condition.results[0].op
        if test is None or test.kind != "compare":
            return None
        counter, limit = test.operands
        direction = test.instruction.comparison_direction
        if counter not in condition.parameters or counter in self._outer:
            counter, limit, direction = limit, counter, _MIRRORED.get(direction, direction)
        if counter not in condition.parameters:
            return None
        position = condition.parameters.index(counter)
        step = self._step(body.parameters[position], body.results[position].op)
        start, end = self.of(loop.operands[position]), self.of(limit)
        if step is None or start is None or end is None or not step.all():
            return None
        if direction == "NE":
            is_reached = ((end - start) % step == 0) & ((end - start) // step >= 0)
        else:
            is_reached = np.sign(step) == {"L": 1, "G": -1, "E": 0}[direction[0]]
        if not is_reached.all():
            return None
        past = end + np.sign(step) * (direction in ("LE", "GE"))
        return max(0, int((-((start - past) // step)).max()))

    def _step(self, counter: Value, update: Op | None) -> Known | None:
        if update is None or update.kind not in ("add", "subtract"):
            return None
        first, second = update.operands
        if update.kind == "add" and second is counter:
            first, second = second, first
        step = self.of(second) if first is counter else None
        return -step if step is not None and update.kind == "subtract" else step
