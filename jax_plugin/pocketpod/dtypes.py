"""XLA's element types and NumPy's dtypes, from the table in xla_plugin/runtime/element_type.cc."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pocketpod import _native


class ElementType(NamedTuple):
    name: str
    numpy_name: str
    bits: int
    primitive_type: int


_TABLE = [*map(ElementType._make, _native.describe_element_types())]
_BY_NAME = {each.name: each for each in _TABLE}
_BY_NUMPY_NAME = {each.numpy_name: each for each in _TABLE}
BY_PRIMITIVE_TYPE = {each.primitive_type: each for each in _TABLE}


@functools.cache
def dtype(element_type: str) -> np.dtype[Any]:
    """Returns the dtype for XLA's name of a type, such as float8_e4m3fn for "f8e4m3fn"."""
    numpy_name = _BY_NAME[element_type].numpy_name
    return np.dtype(getattr(ml_dtypes, numpy_name, numpy_name))


def is_known(of: Any) -> bool:
    """Returns whether XLA has a type for a dtype, which it has not for strings or PRNG keys."""
    return of.name in _BY_NUMPY_NAME


def name(of: np.dtype[Any]) -> str:
    """Returns XLA's name for a dtype."""
    return _BY_NUMPY_NAME[of.name].name


def bits(element_type: str) -> int:
    """Returns a type's width on a chip, which packs the types below a byte."""
    return _BY_NAME[element_type].bits
