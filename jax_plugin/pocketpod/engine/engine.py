"""What the C++ plugin calls. See xla_plugin/runtime/engine.h for its side of each method."""

import dataclasses
import functools
from collections.abc import Callable

from pocketpod.compat.callbacks import CallbackTable
from pocketpod.engine import partition, serialization, spmd
from pocketpod.engine.description import Description
from pocketpod.engine.devices import Devices
from pocketpod.engine.runner import Runner
from pocketpod.engine.source import Pod, Source


@dataclasses.dataclass(frozen=True)
class Program:
    description: Description
    runner: Runner | None
    """None for a pod that is not attached."""
    serialize: Callable[[], bytes]


class Engine:
    pod = Pod
    """How the plugin builds each method's last argument."""

    def __init__(self, callbacks: CallbackTable) -> None:
        self._callbacks = callbacks
        self._devices = Devices()

    def compile(self, code: bytes, options: bytes, pod: Pod) -> Program:
        return self._attach(Source.parse(code, options, pod, self._callbacks), pod)

    def compile_only(self, code: bytes, options: bytes, pod: Pod) -> Program:
        source = Source.parse(code, options, pod, self._callbacks)
        description = partition.describe(source, self._devices)
        return Program(description, None, _serializer(source, pod, lambda: b""))

    def deserialize(self, serialized: bytes, options: bytes, pod: Pod) -> Program:
        stored = serialization.load(serialized, pod.name)
        source = Source.parse(stored.code, stored.options, pod, self._callbacks).moved_by(options)
        return self._attach(source, pod, stored.machine_code)

    def _attach(self, source: Source, pod: Pod, machine_code: bytes = b"") -> Program:
        program = spmd.prepare(source, self._devices, machine_code)
        return Program(
            program.description, program.runner, _serializer(source, pod, program.machine_code)
        )


def _serializer(source: Source, pod: Pod, machine_code: Callable[[], bytes]) -> Callable[[], bytes]:
    """Keeps only the source's bytes: its parsed module holds on to an MLIR context."""
    if source.callbacks:
        return functools.partial(serialization.refuse_callbacks, source.name)
    stored = functools.partial(serialization.Stored, source.code, source.options, source.device_ids)
    return lambda: serialization.dump(stored(machine_code()), pod.name)
