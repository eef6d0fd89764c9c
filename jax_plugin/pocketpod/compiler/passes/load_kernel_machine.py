"""Registers the custom calls through which a Pallas kernel reaches its memory."""

from pocketpod.compiler.program import Program
from pocketpod.tpu.kernels import machine


def load_kernel_machine(program: Program) -> Program:
    if machine.BEGIN_TARGET in program.op_names:
        machine.register_handlers()
    return program
