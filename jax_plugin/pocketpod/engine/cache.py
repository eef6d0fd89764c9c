"""Compiles a small program once, however many single devices it is asked for.

JAX compiles an op on one shard anew for each device, and code that visits every shard of an array,
as Orbax does to save it, would spend minutes on that in a large pod.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable

from pocketpod.compiler import description
from pocketpod.compiler.program import Program
from pocketpod.config import Settings
from pocketpod.executors.runner import Prepared

_MAX_PROGRAMS = 64
_MAX_CODE_BYTES = 1 << 15


class RecentPrograms:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._programs: collections.OrderedDict[object, Prepared] = collections.OrderedDict()

    def get(self, source: Program, settings: Settings, prepare: Callable[[], Prepared]) -> Prepared:
        if source.device_count > 1 or source.callbacks or len(source.code) > _MAX_CODE_BYTES:
            return prepare()
        key = source.code, source.options_for([0]).SerializeAsString(), settings
        with self._lock:
            program = self._programs.get(key)
        if program is None:
            program = prepare()
        else:
            moved = description.moved(program.description, source)
            program = dataclasses.replace(program, description=moved)
        with self._lock:
            self._programs[key] = program
            self._programs.move_to_end(key)
            if len(self._programs) > _MAX_PROGRAMS:
                self._programs.popitem(last=False)
        return program
