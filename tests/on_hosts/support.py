"""Helpers for cases that every host runs, each in its own pytest. hosts_test.py starts them."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def over(*hosts, spec=P("x")):
    """Returns a sharding over the devices of `hosts` in that order, or of all hosts."""
    hosts = hosts or range(jax.process_count())
    devices = [d for host in hosts for d in jax.devices() if d.process_index == host]
    return NamedSharding(Mesh(np.array(devices), ("x",)), spec)


def spread(values, sharding):
    """Returns `values` as a sharded array. Unlike device_put, this runs no program."""
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, values.dtype)


def assert_holds(array, values):
    """Asserts that each local device of the array's sharding holds its shard of `values`."""
    assert (array.shape, array.dtype) == (values.shape, values.dtype)
    ours = {d for d in array.sharding.device_set if d.process_index == jax.process_index()}
    assert {shard.device for shard in array.addressable_shards} == ours
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])
