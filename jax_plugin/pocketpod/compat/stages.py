"""What `pocketpod.analyze` needs of JAX's lowered and compiled functions."""

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.lib.mlir import ir

from pocketpod.compat import xla
from pocketpod.compat.registry import is_ours

_is_intercepting = contextvars.ContextVar("is_intercepting", default=False)


@dataclasses.dataclass(eq=False)
class Request(Exception):
    """Carries a compile that was about to start out of JAX, which caches nothing for it."""

    code: bytes
    options: bytes
    devices: Sequence[xla.Device]


@dataclasses.dataclass(frozen=True)
class CompiledFunction:
    get_memory_stats: Callable[[], object]
    devices: Sequence[xla.Device]


def intercept(module: ir.Module, options: xla.CompileOptions, devices: Any) -> None:
    """Raises a Request in place of a compile, if `unwrap` has started that compile."""
    if _is_intercepting.get():
        _require_ours([*devices])
        raise Request(xla.serialize_module(module), options.SerializeAsString(), [*devices])


def unwrap(stage: object) -> Request | CompiledFunction:
    """Returns a function's compile request, or its executable if JAX has one. Compiles nothing."""
    if isinstance(stage, jax.stages.Traced):
        stage = stage.lower()
    if isinstance(stage, jax.stages.Lowered):
        before = _is_intercepting.set(True)
        try:
            stage = stage.compile()
        except Request as request:
            return request.with_traceback(None)
        finally:
            _is_intercepting.reset(before)
    if not isinstance(stage, jax.stages.Compiled):
        raise TypeError(
            f"pocketpod.analyze takes jax.jit(f).lower(...) or its .compile(), and got a "
            f"{type(stage).__name__}."
        )
    executable: Any = stage._executable
    devices = [*executable._unloaded_executable.device_list]
    _require_ours(devices)
    return CompiledFunction(executable.xla_executable.get_compiled_memory_stats, devices)


def _require_ours(devices: Sequence[xla.Device]) -> None:
    if not is_ours(devices[0].client):
        raise ValueError(
            f"This function is for the {devices[0].client.platform} backend. Lower it while "
            "pocketpod is selected, or with shardings on the devices of "
            "jax.experimental.topologies.get_topology_desc(name, 'pocketpod')."
        )
