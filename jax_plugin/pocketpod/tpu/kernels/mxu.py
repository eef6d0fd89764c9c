"""A core's matrix units, for kernels that drive them by hand with `pltpu.matmul_push_rhs`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pocketpod.tpu.kernels.machine import Machine
from pocketpod.tpu.kernels.views import LANES, SUBLANES, Buffer, DType, Index, Slice, View, bits_of

# These are at least what any chip has. Registers hold float32, and results any 32 bits.
_COLUMNS, _REGISTER_ROWS, _RESULT_ROWS = 256, 512, 2048


class MatrixUnits:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._buffers: dict[str, Buffer] = {}

    def push(self, unit: int, register: int, rhs: jax.Array) -> None:
        self._machine.store(self._register(unit, register, rhs.shape), rhs)

    def multiply(self, unit: int, lhs: jax.Array, register: int | None) -> jax.Array:
        """Multiplies by the unit's matrix, which it first loads from a staging `register`."""
        depth = lhs.shape[1]
        shape = depth, depth // 2 if bits_of(lhs.dtype) < 8 else depth
        loaded = self._register(unit, None, shape)
        if register is not None:
            self._machine.store(loaded, self._machine.load(self._register(unit, register, shape)))
        rhs = self._machine.load(loaded).astype(lhs.dtype)
        is_integer = jnp.issubdtype(lhs.dtype, np.integer)
        return jnp.dot(lhs, rhs, preferred_element_type=np.int32 if is_integer else np.float32)

    def accumulator(self, unit: int, address: int, shape: Sequence[int], dtype: DType) -> View:
        """`address` counts tiles."""
        row = address * SUBLANES * LANES // _COLUMNS
        return self._results(f"the accumulators of MXU {unit}", row, shape, dtype)

    def accumulate(self, accumulator: View, product: jax.Array) -> None:
        self._machine.store(accumulator, self._machine.load(accumulator) + product)

    def pop(self, accumulator: View) -> jax.Array:
        total = self._machine.load(accumulator)
        self._machine.store(accumulator, 0)
        return total

    def enqueue(self, unit: int, product: jax.Array) -> None:
        length = self._machine.load(self._queue_length(unit))
        self._machine.store(self._queue(unit, length, product.shape, product.dtype), product)
        self._machine.store(self._queue_length(unit), length + len(product))

    def dequeue(self, unit: int, shape: Sequence[int], dtype: DType) -> jax.Array:
        machine, (rows, columns) = self._machine, shape
        left = machine.load(self._queue_length(unit)) - rows
        machine.check(left >= 0, f"It pops more results than the FIFO of MXU {unit} holds")
        machine.store(self._queue_length(unit), left)
        queue = self._queue(unit, 0, (_RESULT_ROWS, columns), dtype)
        queued = machine.load(queue)
        machine.store(queue, jnp.roll(queued, -rows, axis=0))
        return queued[:rows]

    def _register(self, unit: int, register: int | None, shape: Sequence[int]) -> View:
        name = "the matrix" if register is None else f"staging register {register}"
        whole = self._find(f"{name} of MXU {unit}", (_REGISTER_ROWS, _COLUMNS), np.float32)
        return whole.slice([Slice(0, size) for size in shape])

    def _queue(self, unit: int, row: Index, shape: Sequence[int], dtype: DType) -> View:
        return self._results(f"the FIFO of MXU {unit}", row, shape, dtype)

    def _queue_length(self, unit: int) -> View:
        return self._find(f"the length of the FIFO of MXU {unit}", (), np.int32)

    def _results(self, name: str, row: Index, shape: Sequence[int], dtype: DType) -> View:
        whole = self._find(name, (_RESULT_ROWS, _COLUMNS), np.int32)
        return whole.slice([Slice(row, shape[0]), Slice(0, shape[1])]).bitcast(np.dtype(dtype))

    def _find(self, name: str, shape: tuple[int, ...], dtype: type) -> View:
        new = Buffer(name, shape, np.dtype(dtype), starts_at_zero=True)
        return self._machine.declare(self._buffers.setdefault(name, new))
