"""Compiles a small program once, however many single devices it is asked for.

JAX compiles an op on one shard anew for each device, and code that visits every shard of an array,
as Orbax does to save it, would spend minutes on that in a large pod.
"""

import collections
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pocketpod.compiler.program import Program

T = TypeVar("T")

_MAX_PROGRAMS = 64
_MAX_CODE_BYTES = 1 << 15


def key_of(code: bytes, program: Program) -> tuple[object, ...]:
    """Returns a key that is equal for equal programs, on any host and on any single device."""
    options = program.options
    # The options come with their maps in any order, and jaxlib writes them in a fixed one.
    ids = [0] if options.device_count == 1 else options.device_ids
    built = options.for_engine_devices(ids).SerializeAsString()
    return code, built, program.pod.title, program.poses_as_tpu


class SingleDeviceCache(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: collections.OrderedDict[object, T] = collections.OrderedDict()

    def get(self, code: bytes, program: Program, build: Callable[[], T]) -> T:
        """Returns `build()`, or what it gave lately for the same `code` on any one device."""
        if program.options.device_count > 1 or program.callbacks or len(code) > _MAX_CODE_BYTES:
            return build()
        key = key_of(code, program)
        with self._lock:
            known = self._recent.get(key)
        built = build() if known is None else known
        with self._lock:
            self._recent[key] = built
            self._recent.move_to_end(key)
            if len(self._recent) > _MAX_PROGRAMS:
                self._recent.popitem(last=False)
        return built
