"""Removes the ops of `jax.debug.inspect_array_sharding` from the module that runs.

The partitioner calls their callbacks. It does so when it makes the view, and once is enough.
"""

from pocketpod.compiler import stablehlo
from pocketpod.compiler.program import Program

_INSPECT_SHARDING = "InspectSharding"


def remove_inspections(program: Program) -> Program:
    if _INSPECT_SHARDING not in program.op_names:
        return program
    module = program.copy_module()
    stablehlo.remove_ops(module, [_INSPECT_SHARDING])
    return program.with_module(module)
