"""Tells from a sequence of calls which programs make up the step. docs/plan.md has the rules."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from pocketpod.report.document import Document

# The fewer signs of a step a program has, the more often it must run before the run ends.
_CALLS_OF_SOLE_UPDATE, _CALLS_OF_UPDATE = 2, 20
_CALLS_WITH_THE_MODEL, _CALLS_OF_ANYTHING = 100, 1000
# A loop may keep each step's metrics, and still count as steady.
_KEPT_SHARE, _KEPT_BYTES = 0.01, 16 << 10
_EAGER = "ops outside jit"

Calls = collections.Counter["Program"]


@dataclasses.dataclass(eq=False)
class Program:
    """A program, and what is known of its calls."""

    data: Document
    """The program as the report has it."""
    argument_types: collections.Counter[Hashable]
    result_types: collections.Counter[Hashable]
    """The types are those of the arrays that have more than one element."""
    kind: Hashable
    """This holds the program's devices and its arguments' dtypes and ranks. It stays the same when
    a function is compiled again for a batch of another shape."""
    is_eager: bool
    """Whether it is one of JAX's own functions. Those can be part of a step, but make no loop."""
    array_bytes: int = 0
    """What its first device held before its last call."""
    calls_at_first: Calls = dataclasses.field(default_factory=Calls)
    calls_at_last: Calls = dataclasses.field(default_factory=Calls)
    """How often each program had been called by this one's first and last call."""
    cycle: Calls | None = None
    """The calls that have come between any two of its own. It is None until it is in a loop."""

    @property
    def name(self) -> str:
        return _EAGER if self.is_eager else str(self.data["name"])

    @property
    def seconds(self) -> float:
        return float(self.data["expected_seconds"])

    @property
    def state_types(self) -> collections.Counter[Hashable]:
        return self.argument_types & self.result_types

    @property
    def state_bytes(self) -> int:
        """Bounds the size of the arrays that it takes and returns anew."""
        memory = self.data["memory"]
        return min(memory["argument_bytes"], memory["output_bytes"]) if self.state_types else 0

    @property
    def unused_bytes(self) -> int:
        """The size of the arrays that its last call did not take."""
        return int(self.array_bytes - self.data["memory"]["argument_bytes"] - _KEPT_BYTES)

    @property
    def takes_model(self) -> bool:
        """Whether it takes most of the arrays, other than its own earlier results."""
        memory = self.data["memory"]
        result_bytes = memory["output_bytes"] - memory["alias_bytes"]
        return bool(self.unused_bytes - result_bytes <= memory["argument_bytes"] / 3)

    @property
    def is_evaluation(self) -> bool:
        """An evaluation updates nothing, and leaves the optimizer's state unused."""
        return _has_matrices(self) and not (self.state_bytes or self.takes_model)

    @property
    def is_training(self) -> bool:
        """A training step takes the whole model and returns it.

        One that accumulates gradients takes two sets of the model's types, and returns one. One
        that only computes them leaves their sum unused.
        """
        returns_all = all(self.argument_types[it] <= n for it, n in self.result_types.items())
        takes_most = self.state_bytes > 0 and self.unused_bytes <= self.state_bytes / 2
        return _has_matrices(self) and returns_all and takes_most

    def is_variant_of(self, other: "Program") -> bool:
        """Returns whether it is the same update, compiled for a batch of another shape."""
        if (self.name, self.kind, self.state_types) != (other.name, other.kind, other.state_types):
            return False
        return bool(self.state_types) and self.argument_types != other.argument_types


class Step(NamedTuple):
    calls: Mapping[Program, float]
    """The programs whose times add up to the step's, and how often each runs in it on average."""
    others: dict[str, float]
    """The mean seconds that other repeated programs take for each step, by their names."""

    @property
    def seconds(self) -> float:
        return sum(each.seconds * count for each, count in self.calls.items())

    @property
    def name(self) -> str:
        """The programs in words, such as "4 x jit_accumulate + jit_update"."""
        counts: dict[str, float] = collections.defaultdict(float)
        for each, count in self.calls.items():
            counts[each.name] += count
        eager = [_EAGER] if counts.pop(_EAGER, 0) else []
        own = (f"{round(n, 2):g} x {name}".removeprefix("1 x ") for name, n in counts.items())
        return " + ".join([*own, *eager])


class Loops:
    def __init__(self) -> None:
        self.calls = Calls()
        self._looping: list[Program] = []
        self._has_trained = False

    def add_call(self, program: Program, array_bytes: int) -> bool:
        """Counts a call. Returns whether it repeats earlier ones, along with all since the last.

        A loop that initializes a model does not count, and is known by filling the memory.
        """
        self.calls[program] += 1
        if program.is_eager:
            return False
        since_last = self.calls - program.calls_at_last
        kept = max(_KEPT_SHARE * program.data["memory"]["total_bytes"], _KEPT_BYTES)
        is_steady = array_bytes <= program.array_bytes + kept
        program.array_bytes, program.calls_at_last = array_bytes, self.calls.copy()
        self._has_trained |= program.is_training
        if self.calls[program] == 1:
            program.calls_at_first = program.calls_at_last
            return False
        if not is_steady:
            return False
        is_first_cycle = program.cycle is None
        if is_first_cycle:
            self._looping.append(program)
        program.cycle = since_last & (program.cycle or since_last)
        # Logging or an evaluation often follows the first step. A second cycle leaves that out.
        if is_first_cycle and len(since_last) > 1:
            return False
        return all(self.calls[each] > 1 or each.is_eager for each in since_last)

    def calls_to_be_sure(self, program: Program) -> int:
        """Returns how many calls of a repeated program end the run."""
        if program.is_training:
            # Arrays that it leaves unused may be the state of a second update, as in a GAN.
            is_sole = program.unused_bytes <= _KEPT_SHARE * program.state_bytes
            return _CALLS_OF_SOLE_UPDATE if is_sole else _CALLS_OF_UPDATE
        is_inference = _has_matrices(program) and program.takes_model and not self._has_trained
        return _CALLS_WITH_THE_MODEL if is_inference else _CALLS_OF_ANYTHING

    def step(self) -> Step | None:
        """Returns the longest cycle from one update of the model's state to the next."""
        with_matrices = [it for it in self._looping if any(map(_has_matrices, it.cycle or ()))]
        if not (programs := with_matrices or self._looping):
            return None
        least = max(each.state_bytes for each in programs) / 2

        def counts(each: Program, anchor: Program) -> bool:
            """Leaves out what only prepares a batch, or sums up metrics."""
            if each.is_eager:
                uses_model = _has_matrices(each) or bool(each.state_types & anchor.state_types)
                return uses_model and self.calls[anchor] > 2
            return each is anchor or _has_matrices(each) or each.state_bytes >= least > 0

        def step_around(anchor: Program) -> Step:
            cycle = (anchor.cycle or Calls()).items()
            calls = {it: n for it, n in cycle if self.calls[it] > 1 and counts(it, anchor)}
            return self.step_of(anchor, calls)

        def is_update(each: Program) -> bool:
            """Returns whether a program has enough state to be an update of a model.

            One with products needs less, since a second model, as in a GAN, may be much smaller.
            """
            return each.state_bytes >= (least / 8 if _has_matrices(each) else least)

        return max(map(step_around, filter(is_update, programs)), key=lambda each: each.seconds)

    def step_of(self, anchor: Program, cycle: Mapping[Program, int]) -> Step:
        """Returns the step that has one call of `anchor`, and its share of the `cycle`'s calls.

        If `anchor` has variants, the step has the mean of them all.
        """
        seen = anchor.calls_at_last - anchor.calls_at_first
        variants = [each for each in seen if each is anchor or each.is_variant_of(anchor)]
        steps_seen = sum(seen[each] for each in variants)
        steps_in_cycle = sum(cycle.get(each, 0) for each in variants)
        calls = {each: count / steps_in_cycle for each, count in cycle.items()}
        calls |= {each: seen[each] / steps_seen for each in variants}
        others: dict[str, float] = collections.defaultdict(float)
        for each, count in seen.items():
            recurs = each in (anchor.cycle or ()) if each.is_eager else self.calls[each] > 1
            if recurs and each not in calls:
                others[each.name] += count * each.seconds / steps_seen
        return Step(calls, others)


def matrix_seconds(program: Document) -> float:
    return float(program["breakdown"]["products"] + program["breakdown"]["kernels"])


def is_named(program: Document, name: str) -> bool:
    """Returns whether `name`, such as "step", "jit_step" or "jit(step)", is the program's."""
    bare = name.strip().replace("(", "_").removesuffix(")")
    return program["name"] in (bare, f"jit_{bare}")


def _has_matrices(program: Program) -> bool:
    return bool(matrix_seconds(program.data))
