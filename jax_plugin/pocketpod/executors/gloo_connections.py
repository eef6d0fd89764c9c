"""Connects the devices of each collective before a program that spans hosts starts.

Gloo would do that on a group's first use, and gives up on a device that is 30 s late. At a
program's start all hosts have just met. Within it, one may be held up by a callback or a branch.
"""

import dataclasses

import jax

from pocketpod import hlo
from pocketpod.compat import xla
from pocketpod.executors import gloo_logging
from pocketpod.executors.interface import Runner

Groups = tuple[tuple[int, ...], ...]
"""Each group lists the indices of its members among a program's devices."""

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Connections:
    """Remembers the groups that are connected. All hosts of a group agree on that."""

    def __init__(self) -> None:
        self._made: set[tuple[tuple[xla.Device, ...], Groups]] = set()

    def before(
        self, runner: Runner, module: hlo.Message, devices: tuple[xla.Device, ...]
    ) -> Runner:
        """Returns a runner that first connects the groups of the collectives in `module`."""
        pending = sorted(_groups_in(module, len(devices)))

        def start(arguments: list[jax.Array], with_token: bool) -> object:
            while pending:
                self._connect(pending.pop(), devices)
            return runner.start(arguments, with_token)

        return dataclasses.replace(runner, start=start)

    def _connect(self, groups: Groups, devices: tuple[xla.Device, ...]) -> None:
        if (devices, groups) not in self._made:
            start = xla.starter(xla.compile_warmup_all_reduce(groups, devices), devices)
            with gloo_logging.dropped():  # The sequencer lets only one program start at a time.
                xla.wait(xla.take_token(start([], True)))
            self._made.add((devices, groups))


def _groups_in(module: hlo.Message, devices: int) -> set[Groups]:
    return {
        tuple(map(tuple, hlo.replica_groups(instruction) or [[*range(devices)]]))
        for computation in module.computations
        for instruction in computation.instructions
        if instruction.opcode in _COLLECTIVES
    }
