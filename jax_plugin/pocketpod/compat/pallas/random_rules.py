"""The rules for a core's random number generator, and for the keys that stand for it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.mosaic import random as pallas_random

from pocketpod.compat.pallas import references
from pocketpod.compat.pallas.interpreter import Rule, Site, wrap_key


def _prng_seed(site: Site, *seeds: Any) -> None:
    site.interpreter.machine.seed([word for seed in seeds for word in jnp.ravel(seed)])


def _prng_random_bits(site: Site, *, shape: tuple[int, ...]) -> jax.Array:
    return site.interpreter.machine.random_bits(shape, np.dtype(np.int32))


def _random_seed(site: Site, seed: Any, *, impl: Any) -> Any:
    if impl != pallas_random.tpu_internal_stateful_impl:
        return site.bind(seed)
    return jnp.uint32(0)  # Such a key has no data. It stands for the generator as it is.


def _random_bits(site: Site, key: Any, *, shape: tuple[int, ...], **_: Any) -> Any:
    impl = _impl_of(site)
    if not pallas_random.is_pallas_impl(impl):
        return site.bind(key)
    if impl == pallas_random.tpu_key_impl:
        _prng_seed(site, key)
    dtype = references.stored_type(site.equation.outvars[0].aval).dtype
    return site.interpreter.machine.random_bits(shape, dtype)


def _random_fold_in(site: Site, key: Any, data: Any) -> Any:
    impl = _impl_of(site)
    if not pallas_random.is_pallas_impl(impl):
        return site.bind(key, data)
    folding = jax.make_jaxpr(impl.fold_in)(wrap_key(key, site.equation.invars[0].aval), data)
    return site.interpreter.evaluate(folding, key, data)


def _impl_of(site: Site) -> Any:
    key: Any = site.equation.invars[0].aval
    return key.dtype._impl


RULES: dict[str, Rule] = {
    "prng_seed": _prng_seed,
    "prng_random_bits": _prng_random_bits,
    "prng_split": lambda _site, key: [*key[0]],
    "prng_join": lambda _site, *words, impl: jnp.stack([*map(jnp.uint32, words)])[None],
    "random_seed": _random_seed,
    "random_bits": _random_bits,
    "random_fold_in": _random_fold_in,
}
