"""Python functions that a program calls, from lowering them to handing them to the engine."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax._src import config
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from pocketpod.compat import marks, xla

_KEY = "pocketpod.callbacks"
_TARGET = "xla_ffi_python_cpu_callback"
PARTITIONED_TARGET = "xla_ffi_partitioned_python_cpu_callback"
"""This call runs on every device with its shard, although its sharding names only the first."""
TARGETS = (_TARGET, PARTITIONED_TARGET, "xla_buffer_python_cpu_callback")
_ASSERTION = "pocketpod_assertion"


@dataclasses.dataclass(frozen=True, eq=False)  # JAX keys its compile cache on callbacks.
class HostCallback:
    """A debug, pure or io callback, as XLA:CPU calls it."""

    function: Callable[..., object]
    results: Sequence[Any]
    """The abstract values of the results, without the token."""
    has_token: bool
    x64: bool = dataclasses.field(default_factory=lambda: config.enable_x64.value)

    def __call__(self, *args: object) -> object:
        # This is a worker's thread, which the caller's `with jax.enable_x64()` does not reach.
        with config.enable_x64(self.x64):
            return self.function(*args)

    def zeros(self, *args: object) -> object:
        """Returns zeros in the shapes of the results, and does not call the function."""
        token = args[:1] if self.has_token else ()
        return (*token, *(np.zeros(result.shape, result.dtype) for result in self.results))


@dataclasses.dataclass(frozen=True, eq=False)
class WaitingCallback:
    """A callback of JAX's TPU interpreter, which may wait for other devices' callbacks."""

    function: Callable[..., object]
    kernel: str

    def __call__(self, *args: object) -> object:
        return self.function(*args)


def callback_index(custom_call: ir.Operation) -> int | None:
    """Returns the index of the host callback that the op calls, or None if it calls none."""
    attributes = custom_call.attributes
    if ir.StringAttr(attributes["call_target_name"]).value not in TARGETS:
        return None
    # JAX writes the first key. A module that has been through HLO has the second.
    key = "mhlo.backend_config" if "mhlo.backend_config" in attributes else "backend_config"
    return int(ir.IntegerAttr(ir.DictAttr(attributes[key])["index"]).value)


def emit_call(index: int, vectors: Sequence[Any] = ()) -> ir.Operation:
    """Adds a call of a host callback that takes `vectors`, and returns others of their types."""
    number: ir.Attribute = ir.IntegerAttr.get(ir.IntegerType.get_unsigned(64), index)
    attributes = {
        "call_target_name": ir.StringAttr.get(_TARGET),
        # A call with results is kept for their sake, and a partly manual shard_map allows no other.
        "has_side_effect": ir.BoolAttr.get(not vectors),
        "api_version": mlir.i32_attr(4),
        "backend_config": ir.DictAttr.get({"index": number}),
    }
    types = [each.type for each in vectors]
    return ir.Operation.create("stablehlo.custom_call", types, vectors, attributes)


def emit_assertion(index: int, vectors: Sequence[Any]) -> ir.Operation:
    """Adds a call as `emit_call` does, of a callback whose only effect is that it raises."""
    call = emit_call(index, vectors)
    marks.put(call, _ASSERTION)
    return call


def is_assertion(custom_call: ir.Operation) -> bool:
    return marks.has(custom_call, _ASSERTION)


def mute_inspection() -> bytes:
    """Returns the `backend_config` of an InspectSharding op whose callback does nothing."""
    return bytes(xla_client.encode_inspect_sharding_callback(_ignore_sharding))


def _ignore_sharding(_sharding: object) -> None:
    """The op holds only this function's address, so it has to live as long as the process."""


class CallbackTable:
    """Carries host callbacks past the PJRT C API, which has no place for Python functions.

    The module takes a key through, and the engine trades that for the callbacks.
    """

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._callbacks: dict[int, Sequence[object]] = {}

    @contextlib.contextmanager
    def attached(self, module: ir.Module, callbacks: Sequence[object]) -> Iterator[ir.Module]:
        """Yields a copy of `module` that has a key. Other threads may be compiling the original."""
        key = next(self._keys)
        self._callbacks[key] = callbacks
        try:
            keyed = xla.copy_module(module)
            with module.context:
                keyed.operation.attributes[_KEY] = mlir.i64_attr(key)
            yield keyed
        finally:
            del self._callbacks[key]

    def take(self, module: ir.Module) -> Sequence[object]:
        """Removes the key from a module, and returns the callbacks that it stood for."""
        attributes = module.operation.attributes
        if _KEY not in attributes:
            return ()
        key = ir.IntegerAttr(attributes[_KEY]).value
        del attributes[_KEY]
        return self._callbacks[key]
