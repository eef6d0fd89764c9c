"""Estimates the memory that a program takes on each chip. docs/memory.md has the method."""

import dataclasses
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

from pocketpod import hlo
from pocketpod.analysis import graph, sources
from pocketpod.analysis.device_module import ArraySpec, DeviceModule
from pocketpod.analysis.memory import liveness

_LISTED = 10


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array, as one device holds it."""

    bytes: int
    """The size on one device, including padding."""
    kind: str
    """One of "argument", "output" and "temporary", or "array" if it belongs to no program."""
    dtype: str
    """The element type in HLO's spelling, such as "bf16"."""
    shape: tuple[int, ...]
    """The global shape. For a temporary, it is the shape of one device's shard."""
    sharding: str = ""
    """The sharding in words, such as "replicated on all 16 devices". A temporary has none."""
    name: str = ""
    """The name of the argument or the output, or of the op that makes the temporary, if any."""
    source: str = ""
    """The source line, such as "train.py:41", or an empty string if it is unknown."""
    padding_bytes: int = 0
    """The part of `bytes` that is tile padding."""


@dataclasses.dataclass(frozen=True)
class Memory:
    """The memory that a program takes on each device, in bytes and with a TPU's tile padding."""

    argument_bytes: int
    """The exact size of the arguments."""
    output_bytes: int
    """The exact size of the outputs."""
    alias_bytes: int
    """The bytes that the outputs share with donated arguments."""
    temp_bytes: int
    """An estimate of the temporaries at their peak."""
    largest: tuple[Buffer, ...] = ()
    """The ten largest buffers that are live at the peak."""
    limit_bytes: int | None = None
    """The device's HBM, or None if the setting `hbm` is off."""
    padding_bytes: int = 0
    """The tile padding of all buffers that are live at the peak."""
    most_padded: Buffer | None = None
    """The buffer with the most padding at the peak, or None if none has any."""
    profile: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """The bytes in use from the program's start to its end, with one iteration of each loop."""

    @property
    def total_bytes(self) -> int:
        """The peak: arguments, outputs and temporaries, less `alias_bytes`."""
        return self.argument_bytes + self.output_bytes - self.alias_bytes + self.temp_bytes


def estimate(module: DeviceModule, devices: int) -> tuple[Memory, Memory]:
    """Returns what each of the module's `devices` takes in HBM, and in its host's memory."""
    view, parameters, results = module.proto(), module.parameters, module.results
    entry, donations = graph.read(view), dict(module.donations)
    usage = liveness.usage(entry, donations, on_host(parameters))
    donated = [parameters[i] for i in donations.values()]

    def buffers() -> Iterator[tuple[hlo.Shape, str, ArraySpec | None, graph.Value]]:
        for spec, value in zip(parameters, entry.parameters, strict=True):
            yield spec.shape, "argument", spec, value
        for i, (spec, value) in enumerate(zip(results, entry.results, strict=True)):
            if i not in donations:
                yield spec.shape, "output", spec, value
        for value in usage.temporaries:
            yield value.shape, "temporary", None, value

    def described(
        shape: hlo.Shape, kind: str, spec: ArraySpec | None, value: graph.Value
    ) -> Buffer:
        return Buffer(
            shape.bytes_on_chip,
            kind,
            shape.element_type,
            spec.global_dims if spec else shape.dims,
            sharding=describe_sharding(spec.global_dims, shape.dims, devices) if spec else "",
            name=spec.name if spec else value.instruction.metadata.op_name,
            source=sources.line_of(value.instruction, view),
            padding_bytes=_padding(shape),
        )

    in_hbm = [each for each in buffers() if each[2] is None or each[2].memory_kind == "device"]
    largest = heapq.nlargest(_LISTED, in_hbm, key=lambda each: each[0].bytes_on_chip)
    listed = tuple(described(*each) for each in largest if each[0].bytes)
    padded = max(in_hbm, key=lambda each: _padding(each[0]), default=None)
    arguments, outputs, aliased = map(_bytes_in_hbm, (parameters, results, donated))
    hbm = Memory(
        arguments,
        outputs,
        aliased,
        usage.bytes,
        listed,
        padding_bytes=sum(_padding(shape) for shape, *_ in in_hbm),
        most_padded=described(*padded) if padded and _padding(padded[0]) else None,
        profile=tuple(arguments + outputs - aliased + each for each in usage.profile or (0,)),
    )
    arguments, outputs, aliased = map(_bytes_on_host, (parameters, results, donated))
    return hbm, Memory(arguments, outputs, aliased, usage.host_bytes)


def on_host(specs: Sequence[ArraySpec]) -> set[int]:
    return {i for i, spec in enumerate(specs) if spec.memory_kind != "device"}


def describe_sharding(global_dims: Sequence[int], shard_dims: Sequence[int], devices: int) -> str:
    tile_counts = [
        -(-length // part) if part else 1
        for length, part in zip(global_dims, shard_dims, strict=True)
    ]
    if devices == 1:
        return "on one device"
    if math.prod(tile_counts) == 1:
        return f"replicated on all {devices} devices"
    return f"split {'x'.join(map(str, tile_counts))} over {devices} devices"


def _padding(shape: hlo.Shape) -> int:
    return shape.bytes_on_chip - shape.bytes


def _bytes_in_hbm(specs: Iterable[ArraySpec]) -> int:
    return sum(spec.shape.bytes_on_chip for spec in specs if spec.memory_kind == "device")


def _bytes_on_host(specs: Iterable[ArraySpec]) -> int:
    return sum(spec.shape.bytes for spec in specs if spec.memory_kind != "device")
