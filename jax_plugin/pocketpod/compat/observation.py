"""Shows a run's recorder what only JAX sees: why it compiles, and what a script reads."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax

from pocketpod.compat import xla
from pocketpod.compat.context import HookContext
from pocketpod.compat.registry import is_ours

_JAX = os.path.dirname(jax.__file__) + os.sep
_PMAP = os.path.join(_JAX, "_src", "pmap.py")
# We look for these names on the stack. A test checks that JAX still has them.
JIT_CALL, JIT_CALL_LOCALS = "cache_miss", frozenset(("args", "jit_info", "kwargs"))
CONSTANT_READER = "_array_mlir_constant_handler"
# With several processes, these read no more than a process has.
CAREFUL_READERS = frozenset(
    (
        "__format__",
        "__repr__",
        "__str__",
        "_handle_array_process_allgather",
        "shard_sharded_device_array_slow_path",
    )
)
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 60


@dataclasses.dataclass(frozen=True)
class CompileEvent:
    program: str
    devices: int
    function: str
    defined_at: str
    """The function's file and line. It is empty for a function of JAX's own."""
    called_at: str
    signature: Mapping[str, str]
    """Maps each thing that the program depends on to its value: "the type of x" to "float32[8]"."""
    is_pmap: bool = False
    """Whether it is the function of JAX's own in which `jax.pmap` wraps the user's."""


class Observer(Protocol):
    @property
    def is_on(self) -> bool: ...
    def compiling(self, request: CompileEvent) -> contextlib.AbstractContextManager[None]: ...
    def record_spanning_read(self, x: jax.Array, hosts: int, *, is_constant: bool) -> None: ...


_lowered = contextvars.ContextVar[Any]("lowered", default=None)
"""The lowered function that this thread is compiling, while a report is kept."""


def compile_lowered(
    original: Callable[..., object], self: Any, *args: Any, **kwargs: Any
) -> object:
    before = _lowered.set(self)
    try:
        return original(self, *args, **kwargs)
    finally:
        _lowered.reset(before)


def compiling(context: HookContext, module: xla.Module) -> contextlib.AbstractContextManager[None]:
    """Tells the recorder of a compile that JAX's own caches have not spared."""
    if _lowered.get() is None or not context.recorder.is_on:
        return contextlib.nullcontext()
    return context.recorder.compiling(_describe(_lowered.get(), xla.module_name(module)))


def note_read(context: HookContext, x: Any) -> None:
    """Tells the recorder if reading `x` in one process would fail on the pod."""
    is_split = not x.sharding.is_fully_replicated and x.size > 0
    if is_split and is_ours(x.sharding._device_assignment[0].client) and context.recorder.is_on:
        hosts, readers = _hosts_needed(x.sharding, x.shape), {*_jax_callers()}
        if hosts and readers.isdisjoint(CAREFUL_READERS):
            context.recorder.record_spanning_read(x, hosts, is_constant=CONSTANT_READER in readers)


def _describe(lowered: Any, program: str) -> CompileEvent:
    facts = lowered.compile_args
    info, shardings = facts["all_args_info"], facts["in_shardings"]
    debug, signature = info.debug_info, {}
    names = dict(enumerate(debug.arg_names or ()))
    for i, aval in enumerate(info.in_avals):
        weak = " (weakly typed)" if getattr(aval, "weak_type", False) else ""
        kind = f"{aval.dtype}{list(aval.shape)}" if hasattr(aval, "dtype") else str(aval)
        signature[f"the type of {names.get(i) or f'argument {i}'}"] = kind + weak
    for i, sharding in zip(sorted(facts["kept_var_idx"]), shardings, strict=False):
        if (spec := getattr(sharding, "spec", None)) is not None:
            signature[f"the sharding of {names.get(i) or f'argument {i}'}"] = str(spec)
    devices: Any = lowered._device_list or ()
    if len(devices):
        signature["the first device"] = str(devices[0].id)
    signature.update(_static_arguments())
    path = debug.func_filename or _JAX
    defined_at = "" if path.startswith(_JAX) else f"{path}:{debug.func_lineno}"
    is_pmap = path == _PMAP
    return CompileEvent(
        program, len(devices), debug.func_name, defined_at, xla.user_source(), signature, is_pmap
    )


def _static_arguments() -> Iterator[tuple[str, str]]:
    """Yields the static arguments, from the frame of the call. A lowered function has lost them."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    call = next((each.f_locals for each in frames if each.f_code.co_name == JIT_CALL), {})
    if not call.keys() >= JIT_CALL_LOCALS:
        return
    info, args = call["jit_info"], call["args"]
    names = dict(enumerate(info.fun_signature.parameters if info.fun_signature else ()))
    given = {names.get(i, i): args[i] for i in info.static_argnums if -len(args) <= i < len(args)}
    given |= {name: x for name, x in call["kwargs"].items() if name in info.static_argnames}
    for name, x in given.items():
        yield f"the static argument {name}", _brief.repr(x)


def _jax_callers() -> Iterator[str]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(_JAX):
            yield frame.f_code.co_name


@functools.lru_cache(maxsize=64)
def _hosts_needed(sharding: Any, shape: tuple[int, ...]) -> int:
    """Returns how many of the pod's hosts an array spans, or 0 if each has all of its values."""
    parts = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        parts[device.host_index].add(tuple(each.start for each in index))
    whole = set().union(*parts.values())
    return 0 if all(part == whole for part in parts.values()) else len(parts)
