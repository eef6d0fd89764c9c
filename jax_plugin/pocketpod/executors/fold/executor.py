"""Runs a whole program folded."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.errors import error
from pocketpod.executors import runner, spmd
from pocketpod.executors.devices import Devices
from pocketpod.executors.fold import survey
from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.program import FoldedProgram, Stack, stacks_among

_MAX_KEPT_VARIANTS = 16


def prepare(source: Program, devices: Devices, stored: Compiled | None = None) -> runner.Prepared:
    """Folds and compiles `source`, unless an earlier compile has `stored` the outcome."""
    if stored is None:
        survey.refuse_unfoldable(source.module, source.callbacks)
    program = FoldedProgram(source, devices, stored.view if stored else b"")
    code = stored.machine_code if stored else b""
    built = program.load(code) if code else program.build().loaded
    described = dataclasses.replace(
        program.description,
        results=built.runner.results,
        machine_bytes=built.machine_bytes,
        may_block=built.may_block,
    )

    def compiled() -> Compiled:
        is_storable = described.results == program.description.results
        return Compiled("fold", built.serialize() if is_storable else b"", program.view)

    build_variant = functools.lru_cache(_MAX_KEPT_VARIANTS)(program.build)

    def adapt(arguments: Sequence[Any]) -> tuple[runner.Runner, list[jax.Array]]:
        try:
            variant = build_variant(stacks_among(arguments)).loaded.runner
        except Unfoldable as cause:
            raise error(
                "UNIMPLEMENTED",
                f"{described.name} got an argument whose replicas differ, and cannot be "
                f"folded for that because of {cause}. Give its replicas the same values, or on "
                f"at most {spmd.MAX_DEVICES} devices try the mode spmd.",
            ) from None
        return variant, [each.array if isinstance(each, Stack) else each for each in arguments]

    executor = runner.Executor(built.runner, program.import_array, adapt)
    return runner.Prepared(described, executor, compiled)
