"""Says what fills a device that has no room, and what to do about it."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from pocketpod import _native, dtypes
from pocketpod.analysis import sources
from pocketpod.analysis.estimate import Estimate
from pocketpod.analysis.memory import usage
from pocketpod.analysis.text import buffer_table
from pocketpod.compat import live_arrays, xla

_LISTED = 8


class OutOfMemoryInfo(NamedTuple):
    """A device that has no room. See OutOfMemoryInfo in xla_plugin/runtime/."""

    device_id: int
    array_bytes: int
    """The size of the arrays that are on the device already."""
    limit_bytes: int
    wanted_bytes: int


def explain_array(info: OutOfMemoryInfo, element_type: str, dims: tuple[int, ...]) -> str:
    """Returns the error message for a new shard that does not fit."""
    needed, device = _needed_and_device(info)
    head = (
        f"There is no room for {element_type}[{','.join(map(str, dims))}] on {device}. It takes "
        f"{_native.format_bytes(info.wanted_bytes)}, and would bring the arrays there to {needed}."
    )
    sharding, source = "this device's part", xla.user_source()
    new = usage.Buffer(info.wanted_bytes, "new", element_type, dims, sharding, "", source)
    buffers = [new, *_largest_arrays(info.device_id, {})]
    return _message(head, buffers, ["Shard these", "delete those that are no longer needed"])


def explain_program(info: OutOfMemoryInfo, estimate: Estimate, arguments: Sequence[int]) -> str:
    """Returns the error message for a call. `arguments` identify its buffers on that device."""
    size, use, (needed, device) = (
        _native.format_bytes,
        estimate.device_memory,
        _needed_and_device(info),
    )
    head = (
        f"{estimate.name} needs about {needed} on {device}: {size(info.array_bytes)} of arrays "
        f"that are there already, {size(info.wanted_bytes - use.temp_bytes)} more for its outputs, "
        f"and an estimated {size(use.temp_bytes)} of temporaries."
    )
    names = dict(zip(arguments, (each.name for each in estimate.view.parameters), strict=True))
    new = [buffer for buffer in use.largest if buffer.kind != "argument"]
    buffers = [*new, *_largest_arrays(info.device_id, names)]
    return _message(head, buffers, _ways_out(use, info.array_bytes))


def _needed_and_device(info: OutOfMemoryInfo) -> tuple[str, str]:
    total = info.array_bytes + info.wanted_bytes
    needed, limit = _native.format_bytes(total), _native.format_bytes(info.limit_bytes)
    if needed == limit:
        needed, limit = f"{total:,} B", f"{info.limit_bytes:,} B"
    return needed, f"device {info.device_id}, which has {limit} of HBM"


def _message(head: str, buffers: Iterable[usage.Buffer], ways_out: Iterable[str]) -> str:
    largest = heapq.nlargest(_LISTED, buffers, key=lambda buffer: buffer.bytes)
    table = buffer_table([*map(vars, largest)])
    return (
        f"{head} The largest:\n{table}\n{', '.join(ways_out)}, or pick a "
        "larger topology. To run anyway: --hbm off, or POCKETPOD_HBM=off."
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
        """Sorts by the size on the device, and puts an array before its own shards."""
        shard = x.sharding.shard_shape(x.shape)
        on_chip, *_ = _native.lay_out_on_chip(dtypes.name(x.dtype), shard, ())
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
    sharding, shard = x.sharding, x.sharding.shard_shape(x.shape)
    if isinstance(sharding, jax.NamedSharding) and math.prod(shard) < x.size:
        return (
            f"sharded P({', '.join(map(repr, sharding.spec))}) over {sharding.num_devices} devices"
        )
    return usage.describe_sharding(x.shape, shard, sharding.num_devices)
