"""Compiles a whole program for the fold executor."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pocketpod.compat import xla
from pocketpod.errors import error
from pocketpod.executors.fold import foldability
from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.program import FoldedProgram, Stack, stacks_among
from pocketpod.executors.interface import CompileRequest, Executable, Runner
from pocketpod.executors.select import MAX_SPMD_DEVICES

_MAX_KEPT_VARIANTS = 16


def compile_program(request: CompileRequest) -> Executable:
    """Folds and compiles a program. Raises Unfoldable if its devices must run concurrently."""
    machine_code = request.saved.machine_code_for("fold")
    is_known_to_fold = request.saved.executor == "fold"
    if not is_known_to_fold:
        foldability.refuse_unfoldable(request.program.module, request.program.callbacks)
    program = FoldedProgram(request)
    if request.is_follower:
        if not is_known_to_fold:
            program.fold()  # If the leader falls back to spmd, this host has to as well.
        runner = Runner.without_work(program.results, xla.read)
        return Executable("fold", program.parameters, runner, program.import_array)
    default = program.load(machine_code) if machine_code else program.build()
    build_variant = functools.lru_cache(_MAX_KEPT_VARIANTS)(program.build)

    def specialize(arguments: Sequence[Any]) -> tuple[Runner, list[jax.Array]]:
        try:
            runner = build_variant(stacks_among(arguments)).runner
        except Unfoldable as cause:
            raise error(
                "UNIMPLEMENTED",
                f"{program.name} got an argument whose replicas differ, and cannot be "
                f"folded for that because of {cause}. Give its replicas the same values, or on "
                f"at most {MAX_SPMD_DEVICES} devices try the mode spmd.",
            ) from None
        return runner, [each.array if isinstance(each, Stack) else each for each in arguments]

    # Loading assumes that every result is a global array, so code that returns a stack is not
    # saved.
    returns_stacks = default.runner.results != program.results
    return Executable(
        "fold",
        program.parameters,
        default.runner,
        program.import_array,
        bytes if returns_stacks else default.machine_code,
        specialize,
    )
