"""The arithmetic of those of Pallas's primitives that JAX can lower only for a TPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pocketpod.tpu.kernels.views import bits_of


def pack_elementwise(*arrays: jax.Array, packed_dtype: Any) -> jax.Array:
    """Narrows the arrays, and puts their elements side by side, the first in the lowest bits."""
    bits = bits_of(np.dtype(packed_dtype))
    packed = jnp.zeros(arrays[0].shape, np.uint32)
    for i, array in enumerate(arrays):
        packed |= _bits_as_uint32(array.astype(packed_dtype)) << (i * bits)
    return packed.astype(f"uint{bits * len(arrays)}")


def unpack_elementwise(
    packed: jax.Array, *, index: int, packed_dtype: Any, unpacked_dtype: Any
) -> jax.Array:
    bits = bits_of(np.dtype(packed_dtype))
    field = (_bits_as_uint32(packed) >> (index * bits)) & ((1 << bits) - 1)
    narrow = lax.bitcast_convert_type(field.astype(f"uint{bits}"), packed_dtype)
    return narrow.astype(unpacked_dtype)


def stochastic_round(x: jax.Array, random_bits: jax.Array, *, target_dtype: Any) -> jax.Array:
    """Rounds to one of the two nearest values, with odds that make the mean `x`."""
    info = jnp.finfo(target_dtype)  # type: ignore[no-untyped-call]
    x = x.astype(np.float32)
    _, exponent = jnp.frexp(x)
    last_place = jnp.maximum(exponent - 1, info.minexp) - info.nmant
    scaled = jnp.ldexp(jnp.abs(x), -last_place)
    below = jnp.floor(scaled)
    threshold = (random_bits >> 8).astype(np.float32) * 2.0**-24
    rounded = jnp.ldexp(jnp.where(scaled - below > threshold, below + 1, below), last_place)
    return jnp.where(jnp.isfinite(x), jnp.copysign(rounded, x), x).astype(target_dtype)


def conv(
    lhs: jax.Array,
    rhs: jax.Array,
    accumulator: jax.Array | None = None,
    *,
    window_reversal: Sequence[bool] | None,
    **params: Any,
) -> jax.Array:
    spatial = params["dimension_numbers"].rhs_spec[2:]
    rhs = lax.rev(rhs, [d for d, flag in zip(spatial, window_reversal or (), strict=False) if flag])
    if accumulator is None:
        return lax.conv_general_dilated(lhs, rhs, **params)
    params["preferred_element_type"] = accumulator.dtype
    return accumulator + lax.conv_general_dilated(lhs, rhs, **params)


def _bits_as_uint32(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, f"uint{bits_of(array.dtype)}").astype(np.uint32)
