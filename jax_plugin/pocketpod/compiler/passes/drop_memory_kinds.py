"""Takes the host's memory kinds off the signature of a program that donates an argument.

All of the engine's arrays are in one kind of memory, and jaxlib aborts if an array is donated to a
result of another kind.
"""

from pocketpod.compiler import stablehlo
from pocketpod.compiler.program import Program

_MEMORY_KIND = "mhlo.memory_kind"
_ON_THE_HOST = ("pinned_host", "unpinned_host")
_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")


def drop_memory_kinds(program: Program) -> Program:
    if stablehlo.signature_strings(program.module, _MEMORY_KIND).isdisjoint(_ON_THE_HOST):
        return program
    if not any(stablehlo.signature_attributes(program.module, name) for name in _DONATIONS):
        return program
    module = program.copy_module()
    stablehlo.remove_signature_attribute(module, _MEMORY_KIND, _ON_THE_HOST)
    return program.with_module(module)
