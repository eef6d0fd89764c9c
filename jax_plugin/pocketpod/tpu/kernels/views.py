"""A kernel's buffers, and the parts of them that its references point at."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

Index = int | jax.Array
DType = np.dtype[Any]

LANES, SUBLANES = 128, 8
"""The columns and the rows of a tile of 32-bit elements. Narrower ones have more rows."""


def bits_of(dtype: DType) -> int:
    return int(jax.dtypes.itemsize_bits(dtype))


def is_constant(index: Index) -> bool:
    """Returns whether a number is neither traced nor a symbolic size of `jax.export`'s."""
    return not isinstance(index, jax.Array) and not jax.export.is_symbolic_dim(index)


def tile_of(rank: int, dtype: DType) -> tuple[int, ...]:
    """Returns the largest tile to which an array may be padded, with a size for each dimension."""
    rows = SUBLANES * max(32 // bits_of(dtype), 1)
    return (rows * LANES,) if rank == 1 else (*[1] * rank, rows, LANES)[2:]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    holds_semaphores: bool = False
    is_operand: bool = False
    """Whether the buffer is an operand or a result. Cores share those, and no other buffers."""
    starts_at_zero: bool = False

    @property
    def poison(self) -> int:
        """The 64 bits that memory holds before it is written: NaN, true, or the highest bit."""
        bits = bits_of(self.dtype)
        if self.starts_at_zero:
            return 0
        if jax.dtypes.issubdtype(self.dtype, np.inexact):
            element = int.from_bytes(np.array(np.nan, self.dtype).tobytes()[:8], "little")
        else:
            element = 1 if self.dtype == bool else 1 << (bits - 1)
        pattern = sum(element << shift for shift in range(0, 64, bits))
        return int(np.uint64(pattern).view(np.int64))


class Slice(NamedTuple):
    start: Index
    size: Index
    step: int = 1


class Range(NamedTuple):
    """The indices that a window takes along one dimension. See xla_plugin/kernels/view.h."""

    extent: Index
    start: Index
    size: Index
    step: int = 1
    padding: int = 0


class Window(NamedTuple):
    element_bits: int
    order: Sequence[int]
    ranges: Sequence[Range]


@dataclasses.dataclass(frozen=True)
class View:
    """A dense array that a chain of windows cuts out of a buffer."""

    buffer: Buffer
    shape: tuple[Index, ...]
    dtype: DType
    windows: tuple[Window, ...] = ()

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        return cls(buffer, buffer.shape, buffer.dtype)

    def slice(self, indices: Sequence[Index | Slice], *, may_enter_padding: bool = False) -> Self:
        """Indexes the leading dimensions. An index that is not a slice drops its dimension.

        A slice whose size is known only at run time may always reach into the padding of the last
        tile, since `emit_pipeline` rounds its last DMA up to that.
        """
        whole = (Slice(0, extent) for extent in self.shape[len(indices) :])
        tile, ranges, shape = tile_of(len(self.shape), self.dtype), [], []
        for index, extent, tile_size in zip((*indices, *whole), self.shape, tile, strict=True):
            start, size, step = index if isinstance(index, Slice) else Slice(index, 1)
            is_lenient = may_enter_padding or not isinstance(size, int)
            padding = -extent % tile_size if is_lenient and isinstance(extent, int) else 0
            ranges.append(Range(extent, start, size, step, padding))
            if isinstance(index, Slice):
                shape.append(size)
        return self._through(Window(bits_of(self.dtype), range(len(ranges)), ranges), shape)

    def pad(self, shape: Sequence[int]) -> Self:
        sizes = zip(self.static_shape, shape, strict=True)
        ranges = [Range(old, 0, new, padding=new - old) for old, new in sizes]
        return self._through(Window(bits_of(self.dtype), range(len(ranges)), ranges), shape)

    def reshape(self, shape: Sequence[Index]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape))

    def transpose(self, order: Sequence[int]) -> Self:
        window = Window(bits_of(self.dtype), order, _whole(self.shape))
        return self._through(window, [self.shape[i] for i in order])

    def bitcast(self, dtype: DType) -> Self:
        """Changes the type as a TPU does, where a wide element holds those of adjacent rows."""
        old, new = bits_of(self.dtype), bits_of(dtype)
        if old == new:
            return dataclasses.replace(self, dtype=dtype)
        *leading, rows, columns = self.static_shape
        packing = max(old, new) // min(old, new)
        wide_rows = math.prod(leading) * (rows // packing if old < new else rows)
        parts = (wide_rows, packing, columns) if old < new else (wide_rows, columns, packing)
        window = Window(min(old, new), (0, 2, 1), _whole(parts))
        swapped = self._through(window, (*leading, rows * old // new, columns))
        return dataclasses.replace(swapped, dtype=dtype)

    @property
    def static_shape(self) -> tuple[int, ...]:
        sizes = tuple(size for size in self.shape if not isinstance(size, jax.Array))
        if len(sizes) != len(self.shape):
            raise NotImplementedError(f"Only a DMA takes {self.buffer.name} with a dynamic size.")
        return sizes

    @property
    def chain(self) -> tuple[Window, ...]:
        """The windows, of which the machine needs at least one."""
        return self.windows or self.slice(()).windows

    def _through(self, window: Window, shape: Sequence[Index]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape), windows=(*self.windows, window))


def _whole(shape: Sequence[Index]) -> list[Range]:
    return [Range(extent, 0, extent) for extent in shape]
