"""What Mosaic's compiler refuses although its lowering in Python does not.

That compiler is in libtpu, so this has only what JAX's tests/pallas/tpu_pallas_test.py expects it
to refuse on every chip. Each message starts with the words that those tests look for.
"""

from typing import Any

import jax
import numpy as np
from jax.extend import core

from pocketpod.tpu.kernels.views import LANES, SUBLANES, bits_of

_SCALAR_OPS = {
    "add": "addi",
    "and": "andi",
    "div": "divsi",
    "max": "maxsi",
    "min": "minsi",
    "mul": "muli",
    "or": "ori",
    "shift_left": "shli",
    "shift_right_arithmetic": "shrsi",
    "shift_right_logical": "shrui",
    "sub": "subi",
    "xor": "xori",
}


def problem_of(equation: core.JaxprEqn) -> str:
    """Returns why a TPU does not compile the equation, and what to do, or an empty string."""
    name = equation.primitive.name
    is_constant = all(isinstance(atom, core.Literal) for atom in equation.invars)
    if is_constant or name not in (*_SCALAR_OPS, "roll"):
        return ""
    result: Any = equation.outvars[0].aval
    if name == "roll":
        return _problem_of_roll(equation, result.shape)
    if not jax.dtypes.issubdtype(result.dtype, np.integer):
        return ""
    bits, way_out = bits_of(result.dtype), f"Convert the {result.dtype} operands to int32 first."
    if not result.shape and bits < 32:
        return f"Only i32 arith.{_SCALAR_OPS[name]} is supported for scalars. {way_out}"
    if name == "add" and bits < 16:
        return f"Only vector<i16> and vector<i32> can be added. {way_out}"
    return ""


def _problem_of_roll(equation: core.JaxprEqn, shape: tuple[int, ...]) -> str:
    axis = equation.params["axis"]
    tile = {len(shape) - 1: LANES, len(shape) - 2: SUBLANES}.get(axis, 1)
    if isinstance(equation.invars[1], core.Literal) or shape[axis] % tile == 0:
        return ""
    return (
        f"unsupported unaligned shape {shape} for a roll by an amount that is not constant. Pad "
        f"dimension {axis} to a multiple of {tile}."
    )
