"""Says what fills a device that has no room, and what to do about it."""

import dataclasses
import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from pocketpod import _native, dtypes
from pocketpod.analysis import sources
from pocketpod.analysis.memory import usage
from pocketpod.analysis.text import table
from pocketpod.compat import live_arrays, xla
from pocketpod.compiler.description import Description

_LISTED = 8


@dataclasses.dataclass(frozen=True)
class OutOfMemoryInfo:
    """See xla_plugin/runtime/shortage.h."""

    device_id: int
    array_bytes: int
    limit_bytes: int
    what: str
    wanted_bytes: int
    arguments: Sequence[int]
    """The identities of their buffers on that device."""


def explain(info: OutOfMemoryInfo, program: Description | None) -> str:
    size, there = _native.format_bytes, info.array_bytes
    needed, limit = size(there + info.wanted_bytes), size(info.limit_bytes)
    if needed == limit:
        needed, limit = (
            f"{there + info.wanted_bytes:,} B",
            f"{info.limit_bytes:,} B",
        )
    device = f"device {info.device_id}, which has {limit} of HBM"
    if program is None:
        source = xla.user_source()
        dtype, _, dims = info.what.rstrip("]").partition("[")
        shape = tuple(int(length) for length in dims.split(",") if length)
        new = [
            usage.Buffer(info.wanted_bytes, "new", dtype, shape, "this device's part", "", source)
        ]
        names: dict[int, str] = {}
        head = (
            f"There is no room for {info.what} on {device}. It takes "
            f"{size(info.wanted_bytes)}, and would bring the arrays there to {needed}."
        )
        ways = "Shard these, delete those that are no longer needed"
    else:
        use = program.device_memory
        new = [buffer for buffer in use.largest if buffer.kind != "argument"]
        names = {at: port.name for at, port in zip(info.arguments, program.parameters, strict=True)}
        head = (
            f"{program.name} needs about {needed} on {device}: {size(there)} of arrays that are "
            f"there already, {size(info.wanted_bytes - use.temp_bytes)} more for its outputs, "
            f"and an estimated {size(use.temp_bytes)} of temporaries."
        )
        ways = ", ".join(_ways_out(use, there))
    buffers = [*new, *_largest_arrays(info.device_id, names)]
    largest = heapq.nlargest(_LISTED, buffers, key=lambda buffer: buffer.bytes)
    return (
        f"{head} The largest:\n{table([*map(vars, largest)])}\n"
        f"{ways}, or pick a larger topology. To run anyway: --hbm off, or POCKETPOD_HBM=off."
    )


def _ways_out(use: usage.Memory, array_bytes: int) -> Iterator[str]:
    yield "Shard these"
    if min(use.argument_bytes, use.output_bytes) > use.alias_bytes:
        yield "donate arguments that the outputs replace (donate_argnums)"
    if array_bytes > use.argument_bytes:
        yield "delete arrays that are no longer needed"
    if use.temp_bytes:
        yield "cut the temporaries with jax.checkpoint or a smaller batch"


def _largest_arrays(device_id: int, arguments: Mapping[int, str]) -> Iterator[usage.Buffer]:
    def rank(x: Any) -> tuple[int, int]:
        """An array comes before its own shards."""
        piece = x.sharding.shard_shape(x.shape)
        on_chip, *_ = _native.lay_out_on_chip(dtypes.name(x.dtype), piece, ())
        return on_chip, x.sharding.num_devices

    seen: set[int] = set()
    for x in sorted(live_arrays.on_device(device_id), key=rank, reverse=True):
        buffer = None if x.is_deleted() else _native.describe_buffers(x.is_ready).get(device_id)
        if buffer is None or buffer[0] in seen:
            continue
        identity, size, name, _ = buffer
        seen.add(identity)
        yield usage.Buffer(
            size,
            "argument" if identity in arguments else "array",
            dtypes.name(x.dtype),
            x.shape,
            _describe_sharding(x),
            arguments.get(identity, name),
            sources.innermost(live_arrays.frames(x)),
        )
        if len(seen) == _LISTED:
            return


def _describe_sharding(x: Any) -> str:
    sharding, piece = x.sharding, x.sharding.shard_shape(x.shape)
    if isinstance(sharding, jax.NamedSharding) and math.prod(piece) < x.size:
        return (
            f"sharded P({', '.join(map(repr, sharding.spec))}) over {sharding.num_devices} devices"
        )
    return usage.describe_sharding(x.shape, piece, sharding.num_devices)
