"""One core's program: the loop over its part of the grid, and the blocks of each step."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pocketpod.tpu.kernels.kernel import Kernel, Pipelined, Step
from pocketpod.tpu.kernels.views import Index, Slice, View


def run(kernel: Kernel, start: Step) -> None:
    """Runs the kernel on the core that `start` is for, whose indices are not set yet."""
    machine = start.machine
    if not kernel.grid:
        kernel.body(start)
        return
    begin: list[Index] = [0] * len(start.grid)
    end = [*start.grid]
    if (axis := kernel.core_axis) is not None:
        share = -(-end[axis] // kernel.cores)
        begin[axis] = start.core * share
        end[axis] = jnp.minimum(begin[axis] + share, end[axis])

    def advance() -> list[jax.Array]:
        machine.line = ""
        return machine.advance(begin, end)

    def run_step(state: Sequence[jax.Array]) -> list[jax.Array]:
        step = dataclasses.replace(start, indices=state[1:])
        for each in kernel.pipelined:
            _select_block(each, step)
        kernel.body(step)
        return advance()

    lax.while_loop(lambda state: state[0] != 0, run_step, advance())


def _select_block(operand: Pipelined, step: Step) -> None:
    index, slices, counts = operand.index_map(step), [], []
    dimensions = zip(index, operand.dimensions, operand.array.shape, strict=True)
    for i, (size, stride, (before, after)), extent in dimensions:
        start = i if stride == 1 else i * stride
        slices.append(Slice(start - before if before else start, size))
        counts.append(max(-(-(before + extent + after) // stride), 1))
    window = View.of(operand.array).slice(slices)
    step.machine.select_block(operand.role, operand.buffer, window, index, counts)
