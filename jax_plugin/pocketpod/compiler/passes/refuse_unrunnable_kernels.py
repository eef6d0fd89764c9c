"""Refuses to run a Pallas kernel that has no emulation. It can still be analysed."""

from pocketpod.compat import emulation
from pocketpod.compiler.program import Program
from pocketpod.errors import error

_EXPORTED = (
    "It has a Pallas kernel that was exported for a TPU, as Mosaic's code. Call the function "
    "itself, or export it for pocketpod."
)


def refuse_unrunnable_kernels(program: Program) -> Program:
    reason = _EXPORTED if emulation.MOSAIC_KERNEL in program.op_names else ""
    if not reason and program.has_emulated_ops:
        reason = emulation.refusal_in(program.module)
    if reason:
        raise error("UNIMPLEMENTED", f"{program.name} cannot run. {reason}")
    return program
