"""Traces calls of the machine that holds a kernel's memory. See xla_plugin/kernels/operations.h.

Each call reads the run's handle from a JAX reference and writes it back, so JAX keeps the calls in
order, through any control flow.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.extend.mlir import ir

from pocketpod import _native
from pocketpod.tpu.kernels.views import Buffer, DType, Index, View, bits_of, is_constant

BEGIN_TARGET, OPERATION_TARGET = TARGETS = ("pocketpod_kernel_begin", "pocketpod_kernel")
"""The custom calls that start a run, and that do all else."""

YIELD = Primitive("yield_to_other_cores")
"""This marks where `scheduling` cuts a core's program. It is never lowered."""
YIELD.def_abstract_eval(lambda: jax.core.ShapedArray((), np.uint32))

_HANDLE = jax.ShapeDtypeStruct((), np.uint32)
_FAULT = jax.ShapeDtypeStruct((4096,), np.uint8)
_NUMBER = jax.ShapeDtypeStruct((), np.int32)

Word = Index | Buffer | View | Sequence[Index]


class Checks(NamedTuple):
    """Which mistakes are faults. See xla_plugin/kernels/machine.h."""

    bounds: bool
    hazards: bool
    leftover_signals: bool


class BlockRole(enum.IntEnum):
    """See xla_plugin/kernels/pipeline.h."""

    INPUT = 0
    OUTPUT = 1
    ALIASED_OUTPUT = 2
    REVISITED_OUTPUT = 3


@dataclasses.dataclass(frozen=True)
class Target:
    """Whom a DMA or a signal goes to. What is not given is the sender's own."""

    device: Index | None = None
    core: Index | None = None


@functools.cache
def register_handlers() -> None:
    for target, handler in zip(TARGETS, _native.kernel_handlers(), strict=True):
        jax.ffi.register_ffi_target(target, handler, platform="cpu")


def is_for_a_mesh(begin: ir.Operation) -> bool:
    """Returns whether the run that this custom call starts has the axes of a mesh."""
    config = ir.DictAttr(begin.attributes["mhlo.backend_config"])
    return bool(ir.StringAttr(config["text"]).value)


def opaque_zero() -> jax.Array:
    """Returns a zero that XLA cannot see through, by asking a run that does not exist."""
    return _operate(jnp.uint32(0), "is_running", "", [], (), [_NUMBER])[1]


class Machine:
    """One run of a kernel. Between `__init__` and `end`, its methods act for the current core."""

    def __init__(
        self, axes: Mapping[Hashable, int], cores: int, checks: Checks, *, communicates: bool
    ) -> None:
        """Starts a run on `cores` cores of each device of a mesh.

        If it `communicates`, a core yields after each wait and before each DMA to another. The
        cores then stay in step, as they nearly do on a pod.
        """
        self.line = ""
        """The kernel's source line, for the messages of the calls that follow."""
        self._communicates, self._devices = communicates, math.prod(axes.values())
        self._ids = collections.defaultdict[Buffer, int](itertools.count().__next__)
        self._calls_back = False
        begin = jax.ffi.ffi_call(BEGIN_TARGET, _HANDLE)
        words = np.array([len(axes), *axes.values(), cores, *checks], np.int64)
        self._handle = jax.new_ref(begin(text="\n".join(map(str, axes)), words=words))

    def finish(self) -> jax.Array:
        """Makes the last checks, and returns the text of the run's fault, padded with zeros."""
        self.line = ""
        return self._call("finish", results=[_FAULT])[0]

    def end(self, results: Sequence[Buffer], *, has_side_effects: bool) -> list[jax.Array]:
        """Frees the machine, and returns the results with a row for each device.

        XLA drops the whole run if no result is used, unless it `has_side_effects`.
        """
        likes = [_in_bytes((self._devices, *each.shape), each.dtype) for each in results]
        words = [self._ids[each] for each in results]
        is_kept = has_side_effects or self._calls_back
        _, *arrays = _operate(self._handle[...], "end", "", words, (), likes, is_kept=is_kept)
        return [_from_bytes(array, each.dtype) for array, each in zip(arrays, results, strict=True)]

    def declare(self, buffer: Buffer) -> View:
        """This must run before a buffer's first use. It may run again."""
        sizes = math.prod(buffer.shape), bits_of(buffer.dtype)
        flags = buffer.holds_semaphores, buffer.is_operand
        self._call("declare", buffer, *sizes, buffer.poison, *flags, text=buffer.name)
        return View.of(buffer)

    def release(self, buffer: Buffer) -> None:
        self._call("release", buffer)

    def fill(self, buffer: Buffer, rows: jax.Array) -> None:
        """Sets an operand, from an array with a row for each device."""
        self._call("import", buffer, data=_to_bytes(rows))

    def load(self, view: View, *, is_masked: bool = False) -> jax.Array:
        words = view, bits_of(view.dtype), is_masked
        return self._read(view.static_shape, view.dtype, "load", *words)

    def store(self, view: View, value: jax.typing.ArrayLike, *, is_masked: bool = False) -> None:
        data = jnp.broadcast_to(jnp.asarray(value, view.dtype), view.static_shape)
        self._call("store", view, bits_of(view.dtype), is_masked, data=_to_bytes(data))

    def start_dma(
        self, source: View, destination: View, sent: View | None, received: View, to: Target
    ) -> None:
        if to.device is not None or to.core is not None:
            self._yield()
        semaphores = *_optional(sent), received
        self._call("start_dma", source, destination, *semaphores, *_optional(to.device, to.core))

    def await_dma(self, semaphore: View, copied: View) -> None:
        """Waits for as many bytes as `copied` has, wherever they went."""
        self._call("await_dma", semaphore, copied, self._communicates)
        self._yield()

    def signal(self, semaphore: View, amount: Index, to: Target) -> None:
        self._call("signal", semaphore, amount, *_optional(to.device, to.core))

    def wait(self, semaphore: View, amount: Index) -> None:
        self._call("wait", semaphore, amount, self._communicates)
        self._yield()

    def poll(self, semaphore: View) -> jax.Array:
        self._yield()
        return self._call("poll", semaphore, results=[_NUMBER])[0]

    def advance(self, begin: Sequence[Index], end: Sequence[Index]) -> list[jax.Array]:
        """Returns whether there is another grid step, and then its indices."""
        return self._call("advance", begin, end, results=[_NUMBER] * (1 + len(begin)))

    def select_block(
        self,
        role: BlockRole,
        buffer: Buffer,
        window: View,
        index: Sequence[Index],
        counts: Sequence[int],
    ) -> None:
        self._call("select_block", role, View.of(buffer), window, index, counts)

    def locate(self) -> list[jax.Array]:
        """Returns the index of the current core's device, and of the core within it."""
        return self._call("locate", results=[_NUMBER] * 2)

    def switch_core(self, label: int) -> jax.Array:
        """Leaves the current core at a label, and returns the label of the next core."""
        return self._call("yield", label, results=[_NUMBER])[0]

    def is_running(self) -> jax.Array:
        """This is false after a fault. Loads then give zeros, on which a loop might never end."""
        return self._call("is_running", results=[_NUMBER])[0] != 0

    def seed(self, seeds: Sequence[Index]) -> None:
        self._call("seed", seeds)

    def random_bits(self, shape: Sequence[int], dtype: DType) -> jax.Array:
        return self._read(shape, dtype, "random_bits")

    def check(self, holds: jax.Array, message: str) -> None:
        self._call("check", holds, data=jnp.asarray(np.frombuffer(message.encode(), np.uint8)))

    def call_back(self, function: Callable[..., object], values: Sequence[Any]) -> None:
        """Calls a Python function at this point of the run, unless that has had a fault."""

        def call(is_running: jax.Array, *values: jax.Array) -> np.uint32:
            if is_running:
                function(*values)
            return np.uint32(0)

        self._calls_back = True
        self.depend_on(io_callback(call, _HANDLE, self.is_running(), *values))

    def depend_on(self, value: jax.Array) -> None:
        """Makes the calls that follow wait for a value, which must be zero."""
        self._handle[...] += value.astype(np.uint32)

    def _yield(self) -> None:
        if self._communicates:
            self.depend_on(YIELD.bind())

    def _read(self, shape: Sequence[int], dtype: DType, operation: str, *words: Word) -> jax.Array:
        (read,) = self._call(operation, *words, results=[_in_bytes(shape, dtype)])
        return _from_bytes(read, dtype)

    def _call(
        self,
        operation: str,
        *words: Word,
        text: str | None = None,
        data: jax.Array | None = None,
        results: Sequence[jax.ShapeDtypeStruct] = (),
    ) -> list[jax.Array]:
        flat = [number for word in words for number in self._flatten(word)]
        arrays = () if data is None else (data,)
        self._handle[...], *returned = _operate(
            self._handle[...], operation, text or self.line, flat, arrays, results
        )
        return returned

    def _flatten(self, word: Word) -> Iterator[Index]:
        if isinstance(word, Buffer):
            yield self._ids[word]
        elif isinstance(word, View):
            yield from (self._ids[word.buffer], len(word.chain))
            for element_bits, order, ranges in word.chain:
                yield from (element_bits, len(order), *order)
                yield from (number for each in ranges for number in each)
        elif isinstance(word, Sequence):
            yield from (len(word), *word)
        else:
            yield word


def _operate(
    handle: jax.Array,
    operation: str,
    text: str,
    words: Sequence[Index],
    arrays: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    is_kept: bool = False,
) -> Sequence[jax.Array]:
    holes = {i: jnp.asarray(word) for i, word in enumerate(words) if not is_constant(word)}
    call = jax.ffi.ffi_call(OPERATION_TARGET, [_HANDLE, *results], has_side_effect=is_kept)
    return call(
        handle,
        *(word if word.dtype == np.int32 else word.astype(np.int32) for word in holes.values()),
        *arrays,
        operation=operation,
        text=text.encode(errors="replace").decode(),
        words=np.array([0 if i in holes else int(word) for i, word in enumerate(words)], np.int64),
        holes=np.array([*holes], np.int64),
    )


def _optional(*words: Word | None) -> Iterator[Word]:
    for word in words:
        yield from (False,) if word is None else (True, word)


def _in_bytes(shape: Sequence[int], dtype: DType) -> jax.ShapeDtypeStruct:
    """Returns an array's type for the machine, where an element of under 8 bits has a byte."""
    return jax.ShapeDtypeStruct(shape, np.uint8 if bits_of(dtype) < 8 else dtype)


def _from_bytes(array: jax.Array, dtype: DType) -> jax.Array:
    bits = bits_of(dtype)
    return lax.bitcast_convert_type(array.astype(f"uint{bits}"), dtype) if bits < 8 else array


def _to_bytes(array: jax.Array) -> jax.Array:
    bits = bits_of(array.dtype)
    return lax.bitcast_convert_type(array, f"uint{bits}").astype(np.uint8) if bits < 8 else array
