"""Tells from a sequence of calls which programs make up the step. docs/plan.md has the rules."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from pocketpod.report.document import Document

# The fewer signs of a step a program has, the more often it must run before the run ends.
_CALLS_OF_TRAINING, _CALLS_WITH_THE_MODEL, _CALLS_OF_ANYTHING = 2, 100, 1000
# A loop may keep each step's metrics, and still count as steady.
_KEPT_SHARE, _KEPT_BYTES = 0.01, 16 << 10

Calls = collections.Counter["Program"]


@dataclasses.dataclass(eq=False)
class Program:
    """One of the script's programs, and what is known of its calls."""

    data: Document
    """The program as the report has it."""
    argument_types: collections.Counter[Hashable]
    result_types: collections.Counter[Hashable]
    """The types are those of the arrays that have more than one element."""
    array_bytes: int = 0
    """What its first device held before its last call."""
    calls_at_first: Calls = dataclasses.field(default_factory=Calls)
    calls_at_last: Calls = dataclasses.field(default_factory=Calls)
    """How often each program had been called by this one's first and last call."""
    cycle: Calls | None = None
    """The calls that have come between any two of its own. It is None until it is in a loop."""

    @property
    def seconds(self) -> float:
        return float(self.data["expected_seconds"])

    @property
    def state_bytes(self) -> int:
        """Bounds the size of the arrays that it takes and returns anew."""
        memory = self.data["memory"]
        has_state = bool(self.argument_types & self.result_types)
        return min(memory["argument_bytes"], memory["output_bytes"]) if has_state else 0

    @property
    def unused_bytes(self) -> int:
        """The arrays that its last call did not take, without its own earlier results."""
        memory = self.data["memory"]
        own_bytes: int = memory["argument_bytes"] + memory["output_bytes"] - memory["alias_bytes"]
        return self.array_bytes - own_bytes - _KEPT_BYTES

    @property
    def takes_model(self) -> bool:
        return bool(self.unused_bytes <= self.data["memory"]["argument_bytes"] / 3)

    @property
    def is_evaluation(self) -> bool:
        """An evaluation updates nothing, and leaves the optimizer's state unused."""
        return bool(matrix_seconds(self.data)) and not (self.state_bytes or self.takes_model)

    @property
    def calls_to_be_sure(self) -> int:
        """A training step takes the whole model and returns it.

        One that accumulates gradients takes two sets of the model's types, and returns one.
        """
        if not matrix_seconds(self.data):
            return _CALLS_OF_ANYTHING
        returns_all = all(self.argument_types[it] <= n for it, n in self.result_types.items())
        if self.state_bytes and returns_all and self.unused_bytes <= self.state_bytes / 2:
            return _CALLS_OF_TRAINING
        return _CALLS_WITH_THE_MODEL if self.takes_model else _CALLS_OF_ANYTHING


class Step(NamedTuple):
    calls: Calls
    """The programs whose times add up to the step's, and how often each runs in it."""
    others: dict[str, float]
    """The mean seconds that other repeated programs take for each step, by their names."""


class Loops:
    def __init__(self) -> None:
        self.calls = Calls()
        self._looping: list[Program] = []

    def add_call(self, program: Program, array_bytes: int) -> bool:
        """Counts a call. Returns whether it repeats earlier ones, along with all since the last.

        A loop that initializes a model does not count, and is known by filling the memory.
        """
        self.calls[program] += 1
        since_last = self.calls - program.calls_at_last
        kept = max(_KEPT_SHARE * program.data["memory"]["total_bytes"], _KEPT_BYTES)
        is_steady = array_bytes <= program.array_bytes + kept
        program.array_bytes, program.calls_at_last = array_bytes, self.calls.copy()
        if self.calls[program] == 1:
            program.calls_at_first = program.calls_at_last
            return False
        if not is_steady:
            return False
        if program.cycle is None:
            self._looping.append(program)
        program.cycle = since_last & (program.cycle or since_last)
        return all(self.calls[each] > 1 for each in since_last)

    def step(self) -> Step | None:
        """Returns the longest cycle from one update of the model's state to the next."""
        with_matrices = [it for it in self._looping if any(map(_has_matrices, it.cycle or ()))]
        if not (programs := with_matrices or self._looping):
            return None
        least = max(each.state_bytes for each in programs) / 2

        def counted_in(anchor: Program) -> Calls:
            """Leaves out what only prepares a batch, or sums up metrics."""
            return Calls(
                {
                    each: count
                    for each, count in (anchor.cycle or {}).items()
                    if self.calls[each] > 1
                    and (each is anchor or _has_matrices(each) or each.state_bytes >= least > 0)
                }
            )

        anchors = (each for each in programs if each.state_bytes >= least)
        anchor = max(anchors, key=lambda each: _seconds(counted_in(each)))
        return self.step_of(anchor, counted_in(anchor))

    def step_of(self, anchor: Program, calls: Calls) -> Step:
        """Returns the step that has these calls for each one of `anchor`."""
        others: dict[str, float] = collections.defaultdict(float)
        for each, count in (anchor.calls_at_last - anchor.calls_at_first).items():
            if each not in calls and self.calls[each] > 1:
                others[each.data["name"]] += count * each.seconds / (self.calls[anchor] - 1)
        return Step(calls, others)


def matrix_seconds(program: Document) -> float:
    return float(program["breakdown"]["products"] + program["breakdown"]["kernels"])


def is_named(program: Document, name: str) -> bool:
    """Returns whether `name`, such as "step", "jit_step" or "jit(step)", is the program's."""
    bare = name.strip().replace("(", "_").removesuffix(")")
    return program["name"] in (bare, f"jit_{bare}")


def _has_matrices(program: Program) -> bool:
    return bool(matrix_seconds(program.data))


def _seconds(calls: Calls) -> float:
    return sum(each.seconds * count for each, count in calls.items())
