"""By default, numbers that a dry run did not compute reach neither storage nor a transfer."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.experimental import multihost_utils
from jax.experimental import transfer as jax_transfer
from jax.sharding import PartitionSpec as P

from pocketpod import transfer
from tests import support
from tests.support import mesh_on, shard

pytestmark = pytest.mark.filterwarnings("ignore::pocketpod.DryRunWarning")

MOST = 2**14
"""The largest number of uncomputed float32 elements that read as zeros."""
XY = ("x", "y")


@pytest.fixture(scope="module", autouse=True)
def _dry():
    with support.attached("v5e-8", mode="dry", dry_limit="256KiB"):
        yield


def uncomputed(*shape, spec=None):
    sharding = None if spec is None else jax.NamedSharding(mesh_on(), spec)
    return jax.jit(lambda: jnp.full(shape, jnp.ones(2**20).sum()), out_shardings=sharding)()


def refused(message="Turn off checkpointing.* --dry-reads zeros"):
    return pytest.raises(jax.errors.JaxRuntimeError, match=message)


def test_losses_metrics_and_tokens_read_as_zeros():
    assert float(uncomputed()) == 0
    for spec in (None, P(), P(XY)):
        np.testing.assert_array_equal(jax.device_get(uncomputed(MOST, spec=spec)), np.zeros(MOST))


READS = {
    "asarray": np.asarray,
    "device_get": jax.device_get,
    "tolist": lambda x: x.tolist(),
    "pickle": pickle.dumps,
    "a shard": lambda x: np.asarray(x.addressable_shards[-1].data),
    "a shard's copy": lambda x: np.asarray(jax.device_put(x.addressable_data(0), jax.devices()[5])),
    "cpu": lambda x: jax.device_put(x, jax.devices("cpu")[0]).block_until_ready(),
    "cpus": lambda x: shard(x, mesh_on("cpu"), XY).block_until_ready(),
}


@pytest.mark.parametrize("read", READS)
def test_no_way_of_reading_gives_a_larger_array(read):
    uploaded = shard(np.ones(5 * MOST, np.float32), mesh_on(), XY)
    moved = shard(uncomputed(MOST + 8, spec=P("x")), jax.sharding.Mesh(jax.devices()[:4], "x"), "x")
    cut = shard(uncomputed(MOST + 8), mesh_on(), XY)
    for x in (uncomputed(MOST + 8), uncomputed(MOST + 8, spec=P(XY)), uploaded, moved, cut):
        with refused():
            READS[read](x)


def test_a_large_array_that_was_computed_is_read():
    x = jnp.arange(4 * MOST, device=jax.NamedSharding(mesh_on(), P(XY)))
    np.testing.assert_array_equal(x, np.arange(4 * MOST))


def test_checkpointers_get_no_zeros_however_small_the_array(tmp_path):
    with refused("cannot be saved"):
        serialization.to_bytes({"bias": uncomputed(8)})
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"bias": jnp.ones(8)}))
        with refused("cannot be saved"):
            manager.save(2, args=ocp.args.StandardSave({"bias": uncomputed(8, spec=P())}))
    assert ocp.CheckpointManager(tmp_path).all_steps() == [1]


@pytest.mark.parametrize("size", [8, 2 * MOST])
def test_a_transfer_gets_no_zeros_however_small_the_array(size):
    x = uncomputed(size, spec=P(XY))
    with transfer.start_transfer_server(x.sharding.mesh.devices.flat[0].client) as server:
        connection = server.connect(server.address())
        server.await_pull(1, x)
        with refused("cannot be transferred.* --dry-reads zeros"):
            connection.pull(1, x, timeout=60).block_until_ready()
        server.await_pull(2, jnp.arange(3))
        assert connection.pull(2, jnp.arange(3), timeout=60).tolist() == [0, 1, 2]


def test_nor_does_jaxs_own_transfer_server():
    x = uncomputed(8)
    server = jax_transfer.start_transfer_server(x.device.client, "127.0.0.1:0", ["127.0.0.1:0"])
    server.await_pull(1, x)
    with refused("cannot be transferred"):
        server.connect(server.address()).pull(1, x).block_until_ready()


def with_debug_nans(x):
    with jax.debug_nans(True), jax.debug_infs(True):
        return jax.jit(lambda x: x * 2)(x)


TRIPS = {
    "another order": lambda x: shard(x, jax.sharding.Mesh(jax.devices()[::-1], "x"), None, "x"),
    "fewer devices": lambda x: shard(x, jax.sharding.Mesh(jax.devices()[:2], "x"), None, "x"),
    "one device": lambda x: jax.device_put(x, jax.devices()[3]),
    "iteration": lambda x: [*x][-1],
    "a list": lambda x: jnp.array([x, x]),
    "a copy": copy.deepcopy,
    "a constant": lambda x: jax.jit(lambda: x + 1)(),
    "pmap": jax.pmap(jnp.negative),
    "debug_nans": with_debug_nans,
    "local data": lambda x: jax.make_array_from_process_local_data(x.sharding, x),
    "host-local": lambda x: multihost_utils.host_local_array_to_global_array(x, mesh_on(), P(XY)),
}


@pytest.mark.parametrize("trip", TRIPS)
def test_jaxs_own_trips_through_the_host_work_and_leave_the_array_uncomputed(trip):
    result = TRIPS[trip](uncomputed(8, 2 * MOST, spec=P(XY)))
    with refused():
        np.asarray(result)
