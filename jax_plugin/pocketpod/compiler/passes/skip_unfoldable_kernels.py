"""Makes a dry run skip the Pallas kernels that it could not run folded.

Those are the kernels that ask for JAX's TPU interpreter, in which devices wait for each other, and
those that have no emulation. Each becomes the opaque op that a TPU has, whose results a dry run
leaves uncomputed.
"""

from pocketpod.compat import emulation
from pocketpod.compiler.program import Program


def skip_unfoldable_kernels(program: Program) -> Program:
    if not program.has_emulated_ops:
        return program
    module = program.copy_module()
    emulation.replace(module, marked=emulation.SKIPPED_WHEN_DRY)
    return program.with_module(module)
