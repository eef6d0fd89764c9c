"""Maps a tensor from a file, so that only the pages that a script looks at are ever read."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class FileMapping:
    """A private, writable mapping of a part of a file.

    Python's own mappings each keep a file descriptor, and a model has more tensors than a process
    may have descriptors.
    """

    def __init__(self, path: str, offset: int, size: int, limit: int) -> None:
        self.limit = limit
        """A dry run leaves out an upload from here that has more bytes than this."""
        lead = offset % mmap.PAGESIZE
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
        with open(path, "rb") as file:
            address = _libc.mmap(None, lead + size, access, flags, file.fileno(), offset - lead)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        weakref.finalize(self, _libc.munmap, address, lead + size).atexit = False
        data = (address + lead, False)
        self.__array_interface__ = {"version": 3, "data": data, "shape": (size,), "typestr": "|u1"}


def map_array(path: str, offset: int, shape: Sequence[int], dtype: Any, limit: int) -> Any:
    """Returns the row-major array that starts at `offset`. Writes to it do not reach the file."""
    mapping = FileMapping(path, offset, math.prod(shape) * np.dtype(dtype).itemsize, limit)
    return np.asarray(mapping).view(dtype).reshape(shape)
