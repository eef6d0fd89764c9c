"""The rules for arithmetic that only a TPU has, and for matrix units that are driven by hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pocketpod.compat.pallas import references
from pocketpod.compat.pallas.interpreter import Rule, Site
from pocketpod.tpu.kernels import arithmetic


def _pure(function: Callable[..., jax.Array]) -> Rule:
    return lambda _site, *operands, **params: function(*map(jnp.asarray, operands), **params)


def _push_rhs(
    site: Site, rhs: jax.Array, *, staging_register: int, mxu_index: int, transpose: bool
) -> None:
    site.interpreter.matrix_units.push(mxu_index, staging_register, rhs.T if transpose else rhs)


# JAX 0.10.2 names an accumulator by its address, and later versions by a reference.
def _acc_lhs(site: Site, *operands: Any, load_staged_rhs: int | None, **params: Any) -> None:
    units = site.interpreter.matrix_units
    if "acc_addr" in params:
        unit = params["mxu_index"]
        product = units.multiply(unit, operands[0], load_staged_rhs)
        accumulator = units.accumulator(unit, params["acc_addr"], product.shape, product.dtype)
    else:
        reference, lhs, *indices = operands
        aval: Any = site.equation.invars[0].aval
        product = units.multiply(aval.memory_space.mxu_id, lhs, load_staged_rhs)
        transforms = params["acc_transforms_tree"].unflatten(indices)
        accumulator = references.resolve(reference, transforms)
    units.accumulate(accumulator, product)


def _pop(site: Site, *operands: Any, **params: Any) -> jax.Array:
    units = site.interpreter.matrix_units
    if "acc_addr" in params:
        address = (params[name] for name in ("mxu_index", "acc_addr", "shape", "dtype"))
        return units.pop(units.accumulator(*address))
    transforms = params["acc_transforms_tree"].unflatten(operands[1:])
    return units.pop(references.resolve(operands[0], transforms))


def _lhs_fifo(site: Site, lhs: jax.Array, *, mxu_index: int, load_staged_rhs: int | None) -> None:
    units = site.interpreter.matrix_units
    units.enqueue(mxu_index, units.multiply(mxu_index, lhs, load_staged_rhs))


def _pop_fifo(site: Site, *, mxu_index: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return site.interpreter.matrix_units.dequeue(mxu_index, shape, dtype)


RULES: dict[str, Rule] = {
    "pack_elementwise": _pure(arithmetic.pack_elementwise),
    "unpack_elementwise": _pure(arithmetic.unpack_elementwise),
    "stochastic_round": _pure(arithmetic.stochastic_round),
    "conv": _pure(arithmetic.conv),
    "matmul_push_rhs": _push_rhs,
    "matmul_acc_lhs": _acc_lhs,
    "matmul_pop": _pop,
    "matmul_lhs_fifo": _lhs_fifo,
    "matmul_pop_fifo": _pop_fifo,
}
