"""Gives the ops of `jax.debug.inspect_array_sharding` a callback that does nothing.

The partitioner calls the user's when it makes the view, and once is enough. The ops themselves must
stay, since a value that is only inspected still takes part in sharding propagation.
"""

from jax.extend.mlir import ir

from pocketpod.compat import callbacks
from pocketpod.compiler import stablehlo
from pocketpod.compiler.program import Program

_INSPECT_SHARDING = "InspectSharding"


def mute_inspections(program: Program) -> Program:
    if _INSPECT_SHARDING not in program.op_names:
        return program
    module = program.copy_module()
    for op in stablehlo.find(module.operation, [_INSPECT_SHARDING]):
        op.attributes["backend_config"] = ir.StringAttr.get(callbacks.mute_inspection(), op.context)
    return program.with_module(module)
