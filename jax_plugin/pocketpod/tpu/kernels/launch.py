"""Runs a call of a kernel on one device, or on all that talk to each other."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pocketpod.tpu.kernels import grid, scheduling
from pocketpod.tpu.kernels.kernel import Kernel, Step
from pocketpod.tpu.kernels.machine import Machine, opaque_zero
from pocketpod.tpu.kernels.views import Index

Report = Callable[[jax.Array], jax.Array]
"""This fails the program if it gets the text of a fault, and otherwise returns a zero."""


def launch(kernel: Kernel, operands: Sequence[jax.Array], report: Report) -> list[jax.Array]:
    """Returns a device's results.

    A kernel that sends to other devices runs for their whole group, on everyone's operands, and
    each device keeps its own results. Fold sees that they all compute the same, and does that once.
    """
    names = tuple(kernel.addressed_axes)
    rows = [lax.all_gather(each, names) if names else each[None] for each in operands]
    device = {name: lax.axis_index(name) for name in kernel.axes}

    def skip() -> list[jax.Array]:
        devices = math.prod(kernel.addressed_axes.values())
        return [jnp.zeros((devices, *each.shape), each.dtype) for each in kernel.results]

    # The branch keeps the run in one op, through all of XLA's passes. So XLA cannot merge the
    # starts of two runs, and fold can tell what belongs together.
    run = functools.partial(_run, kernel, device, rows, report)
    results = lax.switch(opaque_zero(), [run, skip])
    own = lax.axis_index(names) if names else 0
    return [lax.dynamic_index_in_dim(each, own, keepdims=False) for each in results]


def _run(
    kernel: Kernel,
    device: Mapping[Hashable, jax.Array],
    rows: Sequence[jax.Array],
    report: Report,
) -> list[jax.Array]:
    joined = kernel.addressed_axes
    has_peers = bool(joined) or kernel.cores > 1
    communicates = has_peers and (bool(joined) or kernel.addresses_cores)
    machine = Machine(joined, kernel.cores, kernel.checks, communicates=communicates)
    for buffer in kernel.buffers:
        machine.declare(buffer)
    for buffer, each in zip(kernel.operands, rows, strict=True):
        machine.fill(buffer, each)

    def run_core() -> None:
        number, core = machine.locate() if has_peers else (0, 0)
        current = {**device, **_coordinates(number, joined)} if joined else device

        def is_own() -> bool | jax.Array:
            return jnp.stack([current[n] == device[n] for n in joined]).all() if joined else True

        sizes = kernel.load_grid(machine)
        grid.run(kernel, Step(machine, current, core, kernel.cores, (), sizes, is_own))

    if has_peers:
        scheduling.interleave(machine, run_core)
    else:
        run_core()
    machine.depend_on(report(machine.finish()))
    return machine.end(kernel.results, has_side_effects=kernel.has_side_effects)


def _coordinates(number: Index, axes: Mapping[Hashable, int]) -> dict[Hashable, Index]:
    return dict(zip(axes, jnp.unravel_index(number, tuple(axes.values())), strict=True))
