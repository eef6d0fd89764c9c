"""A call of a Pallas kernel, in terms that do not depend on JAX's version."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax

from pocketpod.tpu.kernels.machine import BlockRole, Checks, Machine
from pocketpod.tpu.kernels.views import Buffer, Index, View


class Unsupported(NotImplementedError):
    """A kernel cannot run here. The message goes on from the words "The Pallas kernel 'name'"."""


@dataclasses.dataclass(frozen=True)
class Step:
    """Where a core is, as a kernel's body and its index maps see that."""

    machine: Machine
    device: Mapping[Hashable, Index]
    """The device's index along each axis of the shard_map."""
    core: Index
    cores: int
    indices: Sequence[Index]
    grid: Sequence[Index]
    is_own: Callable[[], bool | jax.Array]
    """Returns whether the core belongs to the device that simulates it, which alone prints."""


class BlockDimension(NamedTuple):
    size: int
    stride: int
    """How far the block moves for each step of its index. That is 1 for `pl.Element`."""
    padding: tuple[int, int] = (0, 0)
    """The index counts from this far before the array's start, and may go this far past its end."""


@dataclasses.dataclass(frozen=True)
class Pipelined:
    """An array of which the kernel sees one block at a time, in a buffer of the core's own."""

    array: Buffer
    buffer: Buffer
    role: BlockRole
    dimensions: Sequence[BlockDimension]
    index_map: Callable[[Step], Sequence[Index]]


@dataclasses.dataclass(frozen=True)
class Kernel:
    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    """A result that is aliased to an operand is that very buffer."""
    scratch: Sequence[Buffer]
    pipelined: Sequence[Pipelined]
    grid: Sequence[int | Buffer]
    """A size that is known only at run time is an operand."""
    body: Callable[[Step], object]
    checks: Checks
    axes: Mapping[Hashable, int]
    """The axes of the shard_map around the call."""
    addressed_axes: Mapping[Hashable, int]
    """The shard_map's axes along which the kernel sends to other devices."""
    cores: int = 1
    """The number of each device's cores that run the kernel."""
    core_axis: int | None = None
    """The axis of the grid whose steps the cores share out, if any."""
    addresses_cores: bool = False
    has_side_effects: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        blocks = (each.buffer for each in self.pipelined)
        return [*dict.fromkeys((*self.operands, *self.results, *self.scratch, *blocks))]

    def load_grid(self, machine: Machine) -> list[Index]:
        return [
            size if isinstance(size, int) else machine.load(View.of(size)) for size in self.grid
        ]
