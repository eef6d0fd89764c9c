"""Has safetensors map the tensors that a dry run leaves out, where it would copy them."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from pocketpod.compat import dry, file_mappings
from pocketpod.compat.context import HookContext

# These are the format's types that its NumPy and Flax readers can return.
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_IS_FOR_JAX = {"np": False, "numpy": False, "flax": True, "jax": True}


@dataclasses.dataclass(frozen=True)
class _File:
    path: str
    version: tuple[int, int]
    is_for_jax: bool


# A reader takes neither attributes nor weak references, so its id stands for it.
_files: dict[int, _File] = {}


def note_file(_original: object, self: object, *args: Any, **kwargs: Any) -> None:
    """Stands in for `__init__`. The reader has opened and checked the file in `__new__`."""
    call = dict(zip(("filename", "framework"), args, strict=False)) | kwargs
    path, is_for_jax = os.path.abspath(call["filename"]), _IS_FOR_JAX.get(call["framework"])
    _files.pop(id(self), None)
    if is_for_jax is not None and (version := _version(path)):
        _files[id(self)] = _File(path, version, is_for_jax)


def get_tensor(context: HookContext, original: Callable[..., object], self: Any, name: str) -> Any:
    if (tensor := _mapped(context, self, name)) is None:
        return original(self, name)
    return jnp.array(tensor) if _files[id(self)].is_for_jax else tensor


def get_tensors(context: HookContext, original: Callable[..., object], self: Any) -> object:
    if not (context.settings.is_dry and id(self) in _files):
        return original(self)
    return {name: self.get_tensor(name) for name in self.offset_keys()}


def get_slice(context: HookContext, original: Callable[..., object], self: Any, name: str) -> Any:
    slices = original(self, name)
    tensor = _mapped(context, self, name)
    if tensor is None:
        return slices
    return _MappedSlices(slices, functools.partial(_mapped, context, self, name), _files[id(self)])


class _MappedSlices:
    """Acts as the result of `get_slice`, and gives views of a mapping where that gives copies."""

    def __init__(self, slices: Any, map_tensor: Callable[[], Any], file: _File) -> None:
        self._slices, self._map_tensor, self._is_for_jax = slices, map_tensor, file.is_for_jax
        self.get_shape, self.get_dtype = slices.get_shape, slices.get_dtype

    def __getitem__(self, index: Any) -> Any:
        parts, shape = index if isinstance(index, tuple) else (index,), self.get_shape()
        # safetensors refuses much that NumPy allows, so it gets every other kind of index.
        is_plain = len(parts) <= len(shape) and all(map(_is_plain_range, parts, shape))
        if not is_plain or (tensor := self._map_tensor()) is None:
            return self._slices[index]
        return jnp.array(tensor[index]) if self._is_for_jax else tensor[index]


def _is_plain_range(part: object, length: int) -> bool:
    if not isinstance(part, slice) or part.step is not None:
        return False
    return bool(0 <= (part.start or 0) < (length if part.stop is None else part.stop) <= length)


def _mapped(context: HookContext, reader: Any, name: str) -> Any:
    """Returns a tensor as a mapping, or None if safetensors is to read it."""
    file = _files.get(id(reader))
    if not (context.settings.is_dry and file and _version(file.path) == file.version):
        return None
    reader.metadata()  # This raises if the reader is closed.
    start, entries, limit = _read_header(file, context.settings.dry_limit)
    entry = entries.get(name)
    if entry is None or stored_size(entry) <= limit or entry["dtype"] not in _DTYPES:
        return None
    offset, dtype = start + entry["data_offsets"][0], _DTYPES[entry["dtype"]]
    return file_mappings.map_array(file.path, offset, entry["shape"], dtype, limit)


@functools.lru_cache(maxsize=16)
def _read_header(file: _File, dry_limit: int) -> tuple[int, dict[str, Any], int]:
    """Returns where the data start, each tensor's entry, and the size of the largest to read."""
    with open(file.path, "rb") as stream:
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        entries.pop("__metadata__", None)
        return stream.tell(), entries, dry.load_limit(map(stored_size, entries.values()), dry_limit)


def stored_size(entry: dict[str, Any]) -> int:
    """Returns the number of bytes of the tensor that an entry of a header describes."""
    begin, end = entry["data_offsets"]
    return int(end - begin)


def _version(path: str) -> tuple[int, int] | None:
    """Returns what changes when a file is replaced, or None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
