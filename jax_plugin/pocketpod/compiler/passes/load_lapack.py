"""Loads the LAPACK kernels that a program calls.

JAX does that while it lowers, and a saved executable has not been lowered in this process. A call
of a kernel that is not loaded crashes.
"""

from pocketpod.compat import xla
from pocketpod.compiler.program import Program


def load_lapack(program: Program) -> Program:
    if any(map(xla.is_lapack, program.op_names)):
        xla.load_lapack()
    return program
