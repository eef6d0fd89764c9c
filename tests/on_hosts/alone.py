"""Host 5 of the 512 of a v5p:8x16x16, without the others. as_host_test.py starts it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax._src import distributed
from jax.experimental import io_callback, multihost_utils, topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.on_hosts.support import assert_holds, over, spread

pytestmark = pytest.mark.filterwarnings("ignore::pocketpod.DryRunWarning")

MESH = Mesh(jax.devices(), "x")
ROWS, WHOLE = NamedSharding(MESH, P("x")), NamedSharding(MESH, P())
VALUES = np.arange(1, 2049, dtype=np.float32)


def test_it_has_the_devices_that_the_pods_host_has():
    theirs = [d.id for d in topologies.get_topology_desc().devices if d.process_index == 5]
    assert (jax.process_index(), jax.process_count(), jax.device_count()) == (5, 512, 2048)
    assert [d.id for d in jax.local_devices()] == theirs
    assert jax.distributed.is_initialized()


def test_it_has_its_own_shards_and_cannot_read_the_rest():
    x = jax.make_array_from_process_local_data(ROWS, VALUES[20:24])
    assert_holds(x, VALUES)
    with pytest.raises(RuntimeError, match="non-addressable"):
        np.asarray(x)


def test_what_needs_other_hosts_shards_is_uncomputed_and_the_rest_is_computed():
    step = jax.jit(lambda count, x: (count + 1, x.sum(), jnp.cumsum(jnp.ones_like(x))))
    count = jax.device_put(np.int32(7), WHOLE)
    for _ in range(3):
        count, total, ramp = step(count, jax.device_put(VALUES, ROWS))
    assert (int(count), float(total)) == (10, 0)
    assert_holds(ramp, VALUES)


def test_a_loader_that_gives_every_host_the_whole_batch_runs_out_of_hbm():
    batch = np.broadcast_to(np.float32(1), (1 << 16, 1 << 21))
    assert jax.make_array_from_process_local_data(ROWS, batch[:128]).shape == batch.shape
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.make_array_from_process_local_data(ROWS, batch)


def test_multihost_utils_return_with_zeros_for_the_other_hosts():
    multihost_utils.sync_global_devices("here")
    multihost_utils.assert_equal({"a": VALUES})
    for tiled in (False, True):
        expected = np.zeros((512, 2048), np.float32)
        expected[5] = VALUES
        gathered = multihost_utils.process_allgather(VALUES, tiled=tiled)
        np.testing.assert_array_equal(
            gathered, expected.ravel() if tiled else expected, strict=True
        )
    assert multihost_utils.process_allgather(True).nonzero()[0].tolist() == [5]
    assert multihost_utils.broadcast_one_to_all({"seed": 3}) == {"seed": 0}
    assert multihost_utils.broadcast_one_to_all({"seed": 3}, is_source=True) == {"seed": 3}
    assert not multihost_utils.reached_preemption_sync_point(0)
    with multihost_utils.live_devices(jax.devices()) as live:
        assert len(live) == 2048


def test_the_coordinator_passes_barriers_and_names_a_key_that_nobody_will_set():
    client = distributed.global_state.client
    client.wait_at_barrier("here", 60_000)
    client.key_value_set("own", "value")
    assert client.blocking_key_value_get("own", 60_000) == "value"
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"'theirs'.* other 511 are absent"):
        client.blocking_key_value_get("theirs", 10)


def test_callbacks_are_called_for_its_own_devices_and_give_no_values_for_the_others():
    calls = []

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=(), out_specs=P(), check_vma=False)
    def work():
        jax.debug.callback(lambda i: calls.append(int(i)), jax.lax.axis_index("x"))
        return 1 + jax.lax.psum(io_callback(lambda: np.float32(1), jnp.float32(0)), "x")

    assert float(work()) == 0
    jax.effects_barrier()
    assert sorted(calls) == [20, 21, 22, 23]


def test_a_copy_from_another_host_is_uncomputed_and_one_to_another_returns():
    assert_holds(jax.device_put(spread(VALUES, over(4)), over(5)) + 1, 0 * VALUES)
    assert (
        not jax.device_put(spread(VALUES, over(5)), over(6)).block_until_ready().addressable_shards
    )


def test_it_restores_its_part_of_a_real_checkpoint(tmp_path):
    save = f"""if True:
        import numpy as np, orbax.checkpoint as ocp
        with ocp.CheckpointManager({str(tmp_path)!r}) as manager:
            tree = {{"step": np.int32([3]), "w": np.arange(1, 2049, dtype=np.float32)}}
            manager.save(3, args=ocp.args.StandardSave(tree))
    """
    subprocess.run(["env", "JAX_PLATFORMS=cpu", sys.executable, "-c", save], check=True)
    wanted = {
        "step": jax.ShapeDtypeStruct((1,), np.int32, sharding=WHOLE),
        "w": jax.ShapeDtypeStruct((2048,), np.float32, sharding=ROWS),
    }
    with ocp.CheckpointManager(tmp_path) as manager:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(wanted))
    assert state["step"] + 1 == 4
    assert_holds(state["w"], VALUES)


def test_a_save_that_needs_the_other_hosts_is_refused_at_once(tmp_path):
    refused = pytest.raises(jax.errors.JaxRuntimeError, match="All hosts save a checkpoint")
    with refused, ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": jax.device_put(VALUES, ROWS)}))
