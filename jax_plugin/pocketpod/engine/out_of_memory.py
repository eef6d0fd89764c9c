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
from pocketpod.compiler import locations
from pocketpod.compiler.program import Program

_LISTED = 8


class OutOfMemoryInfo(NamedTuple):
    """A device that has no room. See OutOfMemoryInfo in xla_plugin/runtime/."""

    device_id: int
    array_bytes: int
    """The size of the arrays that are on the device already."""
    limit_bytes: int
    wanted_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.array_bytes + self.wanted_bytes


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


def explain_compile(program: Program, estimate: Estimate, limit_bytes: int) -> str:
    """Returns the error message for a program that does not fit even on an empty device."""
    size, use = _native.format_bytes, estimate.device_memory
    needed, limit = _told_apart(use.total_bytes, limit_bytes)
    source = locations.source_of([op.operation for op in xla.main_ops(program.module)])
    head = (
        f"{estimate.name} needs about {needed} on each device, which has {limit} of HBM: "
        f"{size(use.argument_bytes)} of arguments, {size(use.output_bytes - use.alias_bytes)} more "
        f"for its outputs, and an estimated {size(use.temp_bytes)} of temporaries."
        f"{source and f' It was traced{source}.'}"
    )
    message = _message(head, use.largest, _ways_out(use, use.argument_bytes))
    return f"{message}\n{_as_a_tpu_says(use.total_bytes, limit_bytes)}"


def _as_a_tpu_says(needed_bytes: int, limit_bytes: int) -> str:
    """Returns both wordings that libtpu has for this, since searches for a batch size read them."""
    needed, limit, excess = map(
        _as_xla_writes, (needed_bytes, limit_bytes, needed_bytes - limit_bytes)
    )
    return (
        "In a TPU's words: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
        f"Used {needed} of {limit} hbm. Exceeded hbm capacity by {excess}. Or: Ran out of memory "
        f"on HBM, the total memory required for HLO temporaries ({needed}) exceeds available HBM "
        f"({limit})."
    )


def _as_xla_writes(size: int) -> str:
    """Returns a size such as "512B", "1.5K" or "15.75G"."""
    power = min((size.bit_length() - 1) // 10, 6)
    return f"{size / 1024**power:.{min(power, 2)}f}{'BKMGTPE'[power]}"


def _needed_and_device(info: OutOfMemoryInfo) -> tuple[str, str]:
    needed, limit = _told_apart(info.needed_bytes, info.limit_bytes)
    return needed, f"device {info.device_id}, which has {limit} of HBM"


def _told_apart(needed_bytes: int, limit_bytes: int) -> tuple[str, str]:
    """Formats two sizes, to the byte if they would otherwise read alike."""
    needed, limit = _native.format_bytes(needed_bytes), _native.format_bytes(limit_bytes)
    return (f"{needed_bytes:,} B", f"{limit_bytes:,} B") if needed == limit else (needed, limit)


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
