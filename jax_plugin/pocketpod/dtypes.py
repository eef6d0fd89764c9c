"""XLA's names for element types, and their NumPy counterparts."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

_ORDINARY = {"pred": "bool", "bf16": "bfloat16", "c64": "complex64", "c128": "complex128"}
_PREFIXES = {"s": "int", "u": "uint", "f": "float"}


@functools.cache
def dtype(element_type: str) -> np.dtype[Any]:
    """For example float8_e4m3fn for "f8e4m3fn"."""
    spelled = _ORDINARY.get(element_type)
    if spelled is None:
        spelled = _PREFIXES[element_type[0]] + element_type[1:].replace("e", "_e", 1)
    return np.dtype(getattr(ml_dtypes, spelled, spelled))


def name(of: np.dtype[Any]) -> str:
    """The inverse of `dtype`."""
    for element_type, spelled in _ORDINARY.items():
        if of.name == spelled:
            return element_type
    letter, prefix = next(item for item in _PREFIXES.items() if of.name.startswith(item[1]))
    return letter + of.name.removeprefix(prefix).replace("_", "")


@functools.cache
def bits(element_type: str) -> int:
    """The width on a chip, which packs types below a byte."""
    if element_type == "pred":
        return 8
    return int(element_type.lstrip("bcfsu").partition("e")[0])
