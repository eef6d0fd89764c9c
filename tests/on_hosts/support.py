"""For cases that every host of a job runs, each in its own pytest. hosts_test.py starts them."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def over(*hosts, spec=P("x")):
    """On the devices of these hosts in this order, or on all."""
    hosts = hosts or range(jax.process_count())
    devices = [d for host in hosts for d in jax.devices() if d.process_index == host]
    return NamedSharding(Mesh(np.array(devices), ("x",)), spec)


def spread(values, sharding):
    """Runs no program, unlike device_put."""
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, values.dtype)


def assert_holds(array, values):
    """This host's shards, of which there must be one for each of its devices in the sharding."""
    assert (array.shape, array.dtype) == (values.shape, values.dtype)
    ours = {d for d in array.sharding.device_set if d.process_index == jax.process_index()}
    assert {shard.device for shard in array.addressable_shards} == ours
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])
