"""Gives the default layout to the parameters and results whose layout is left to the compiler.

The partitioner runs without the pass of XLA's that would choose one.
"""

from pocketpod.compiler import stablehlo
from pocketpod.compiler.program import Program


def drop_auto_layouts(program: Program) -> Program:
    if "auto" not in stablehlo.signature_strings(program.module, stablehlo.LAYOUT):
        return program
    module = program.copy_module()
    stablehlo.remove_signature_attribute(module, stablehlo.LAYOUT, ["auto"])
    return program.with_module(module)
