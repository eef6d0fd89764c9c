"""Turns JAX's moves between memory kinds into MoveToHost and MoveToDevice.

A TPU's compiler does the same, and XLA's partitioner knows only those two.
"""

from jax.extend.mlir import ir

from pocketpod.compiler import stablehlo
from pocketpod.compiler.program import Program

_MOVE = "annotate_device_placement"


def lower_host_moves(program: Program) -> Program:
    if _MOVE not in program.op_names:
        return program
    module = program.copy_module()
    for op in stablehlo.find(module.operation, [_MOVE]):
        is_to_host = "_host" in str(op.attributes["mhlo.frontend_attributes"])
        target = "MoveToHost" if is_to_host else "MoveToDevice"
        op.attributes["call_target_name"] = ir.StringAttr.get(target, op.context)
        op.attributes["has_side_effect"] = ir.BoolAttr.get(False, op.context)
    return program.with_module(module)
