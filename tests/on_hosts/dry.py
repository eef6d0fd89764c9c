"""A dry run on the same pod as programs.py, with a limit of 1 MiB and no reads of zeros."""

import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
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


@pytest.fixture(scope="module")
def saved():
    """Host 0 has a process of the cpu backend save real arrays, in a folder that all hosts get."""
    save = """if True:
        import sys, numpy as np, orbax.checkpoint as ocp
        small = np.arange(256, dtype="f").reshape(64, 4)
        tree = {"large": np.ones((1024, 1024), "f"), "small": small}
        ocp.PyTreeCheckpointer().save(sys.argv[1] + "/tree", tree)
        np.save(sys.argv[1] + "/large.npy", tree["large"])
    """
    store = distributed.global_state.client
    with tempfile.TemporaryDirectory() as own:
        if HOST == 0:
            subprocess.run(
                ["env", "JAX_PLATFORMS=cpu", sys.executable, "-c", save, own], check=True
            )
            store.key_value_set("saved", own)
        yield store.blocking_key_value_get("saved", 120_000)
        multihost_utils.sync_global_devices("All have read it.")


@pytest.mark.parametrize("one_replica_reads", [False, True])
def test_every_host_restores_its_shards_of_the_small_arrays_alone(saved, one_replica_reads):
    handlers = ocp.type_handlers
    handler, arguments = (
        (handlers.SingleReplicaArrayHandler(), handlers.SingleReplicaArrayRestoreArgs)
        if one_replica_reads
        else (handlers.ArrayHandler(), handlers.ArrayRestoreArgs)
    )
    rows = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 8)), ("replica", "x")), P("x"))
    wanted = {
        name: arguments(sharding=rows, global_shape=shape, dtype=np.float32)
        for name, shape in (("large", (1024, 1024)), ("small", VALUES.shape))
    }
    registry = handlers.create_type_handler_registry((jax.Array, handler))
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))
    tree = checkpointer.restore(f"{saved}/tree", ocp.args.PyTreeRestore(wanted, wanted))
    assert_holds(tree["small"], VALUES)
    assert_uncomputed(tree["large"])


def test_every_host_puts_a_mapped_array_without_reading_it(saved):
    mapped = np.load(f"{saved}/large.npy", mmap_mode="r")
    assert_uncomputed(jax.device_put(mapped, over()))
    (pages,) = (each for each in psutil.Process().memory_maps() if each.path == mapped.filename)
    assert pages.rss < mapped.nbytes / 16
