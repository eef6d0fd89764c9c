"""The arrays that a script has on the pod: how much they take, and where they were made."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import source_info_util

from pocketpod import _native
from pocketpod.config import PLATFORM


def size_on_devices(original: Callable[[Any], int], *args: Any) -> int:
    """Returns the size that an array has on the chips, with its padding."""
    (x,) = args
    buffers = [] if x.is_deleted() else [*_native.describe_buffers(x.is_ready).values()]
    return int(buffers[0][1] * x.sharding.num_devices) if buffers else original(x)


def on_device(device_id: int) -> list[Any]:
    """Returns the arrays in a device's HBM. Shards that were taken of one are listed beside it."""
    is_there: dict[int, bool] = {}

    def has_device(sharding: Any) -> bool:
        if id(sharding) not in is_there:
            is_there[id(sharding)] = any(d.id == device_id for d in sharding.device_set)
        return is_there[id(sharding)]

    arrays = jax.live_arrays(PLATFORM)
    return [x for x in arrays if x.sharding.memory_kind == "device" and has_device(x.sharding)]


def frames(x: Any) -> list[tuple[str, int]]:
    """Returns the user's stack frames at the call that made `x`, the innermost first."""
    return [(f.file_name, f.start_line) for f in source_info_util.user_frames(x.traceback)]
