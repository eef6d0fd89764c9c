"""A dry run on the same pod as programs.py, with a limit of 1 MiB and no reads of zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.on_hosts.support import assert_holds, over, spread

HOST = jax.process_index()
VALUES = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)


def large(sharding):
    return jax.jit(lambda: jnp.ones((1 << 16, 1 << 14)), out_shardings=sharding)()


def assert_uncomputed(x):
    for shard in x.addressable_shards:
        with pytest.raises(jax.errors.JaxRuntimeError, match="was not computed"):
            np.asarray(shard.data)


def test_all_hosts_get_the_small_results_and_none_the_others():
    step = jax.jit(lambda w, x: (w + 1, w.sum(), x + 1), donate_argnums=0)
    weights, x = large(over()), spread(VALUES, over())
    for _ in range(3):
        weights, loss, x = step(weights, x)
    assert_holds(x, VALUES + 3)
    assert_uncomputed(weights), assert_uncomputed(loss)
    assert jax.local_devices()[0].memory_stats()["bytes_in_use"] >= weights.nbytes // 16


def test_a_shard_that_one_host_lacks_is_uncomputed_for_all():
    local = np.split(VALUES, 16)[0]
    shards = [jax.device_put(local, device) for device in jax.local_devices()]
    if HOST == 3:
        shards[2] += large(shards[2].sharding)[0, 0]
    assert_uncomputed(jax.make_array_from_single_device_arrays((64, 4), over(), shards).sum())


def test_a_copy_to_other_hosts_keeps_what_is_computed_and_what_is_not():
    here, there = over(0, 1), over(2, 3)
    weights, x = large(here), spread(VALUES, here)
    moved = jax.device_put([weights, x + weights[0, 0], x + 1], there)
    assert_holds(moved[2], VALUES + 1)
    assert_uncomputed(moved[0]), assert_uncomputed(moved[1]), assert_uncomputed(moved[1] + 1)


def test_device_put_takes_an_array_whose_copies_from_all_hosts_exceed_the_limit():
    values = np.arange(1 << 17, dtype=np.float32)
    assert jax.device_put(values, over(spec=P("x"))).max() == values.max()
    for differing in (values + HOST, values[:16] + HOST):
        with pytest.raises(AssertionError):
            jax.device_put(differing, over())
