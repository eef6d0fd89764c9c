"""Programs that span hosts. hosts_test.py runs them as four processes on four v5e:2x2 slices."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback, mesh_utils, multihost_utils, serialize_executable
from jax.experimental import topologies as compile_only
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.on_hosts.support import assert_holds, over, spread

HOST = jax.process_index()
VALUES = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)


def test_each_process_has_the_devices_of_its_host():
    def described(devices):
        return [(d.id, d.process_index, d.coords, d.slice_index) for d in devices]

    assert jax.process_count() == 4
    pod = compile_only.get_topology_desc().devices
    assert described(jax.devices()) == described(pod)
    assert described(jax.local_devices()) == described(d for d in pod if d.process_index == HOST)
    assert [d.local_hardware_id for d in jax.local_devices()] == list(
        range(jax.local_device_count())
    )
    assert jnp.ones(3).devices() == {jax.local_devices()[0]}


def test_an_array_is_made_of_each_hosts_own_data():
    x = jax.make_array_from_process_local_data(over(), np.split(VALUES, 4)[HOST])
    assert_holds(x, VALUES)
    assert x.sum() == VALUES.sum()
    with pytest.raises(RuntimeError, match="non-addressable"):
        np.asarray(x)


def test_multihost_utils():
    multihost_utils.sync_global_devices("here")
    assert multihost_utils.broadcast_one_to_all(np.int32(HOST + 7)) == 7
    assert multihost_utils.process_allgather(np.int32(HOST)).tolist() == [0, 1, 2, 3]
    with pytest.raises(AssertionError):
        multihost_utils.assert_equal(np.int32(HOST))


def test_collectives_across_slices_in_any_device_order():
    devices = mesh_utils.create_hybrid_device_mesh((1, 4), (4, 1))
    mesh, both = Mesh(devices[::-1, ::-1], ("slice", "x")), P(("slice", "x"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=both, out_specs=(P("x"), both))
    def step(x):
        ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
        return jax.lax.psum(x, "slice"), jax.lax.ppermute(x, ("slice", "x"), ring)

    summed, shifted = step(spread(VALUES, NamedSharding(mesh, both)))
    assert_holds(summed, sum(np.split(VALUES, 4)))
    assert_holds(shifted, np.roll(VALUES, 64 // mesh.size, 0))


@pytest.mark.parametrize("hosts", [(0, 1), (3, 1), (2,)])
@pytest.mark.parametrize("others_call_it", [True, False])
def test_a_program_over_some_of_the_hosts(hosts, others_call_it):
    if others_call_it or HOST in hosts:
        centred = jax.jit(lambda x: x - x.max(0))(spread(VALUES, over(*hosts)))
        assert_holds(centred, VALUES - VALUES.max(0))


def test_a_long_run_of_donating_steps_that_nobody_waits_for():
    step = jax.jit(lambda x: jnp.roll(x, 1, 0) + 1, out_shardings=over(), donate_argnums=0)
    x = spread(VALUES, over())
    for _ in range(70):
        x = step(x)
    assert_holds(x, np.roll(VALUES, 70, 0) + 70)


def test_programs_start_in_the_order_of_their_calls_whichever_thread_makes_them():
    released, results = threading.Event(), []
    local = np.split(VALUES, 4 * jax.local_device_count())[0]
    held = jax.jit(lambda x: io_callback(lambda x: (released.wait(60), x)[1], x, x))
    # Only on host 0 is the first program's input late, so the second could overtake it there.
    shards = [jax.device_put(local, d) for d in jax.local_devices()]
    shards[0] = held(shards[0]) if HOST == 0 else shards[0]
    late = jax.make_array_from_single_device_arrays(VALUES.shape, over(), shards)
    first, ready = late.sum(), spread(VALUES, over())
    other = threading.Thread(target=lambda: results.append(ready.max()))
    other.start()
    other.join()
    released.set()
    assert (first, results[0]) == (local.sum() * jax.device_count(), VALUES.max())


def test_the_thread_guard_refuses_other_threads_and_not_its_own():
    x = spread(VALUES, over())
    with jax.thread_guard(True), concurrent.futures.ThreadPoolExecutor(1) as other:
        assert x.sum() == VALUES.sum()
        with pytest.raises((RuntimeError, ValueError), match="thread guard was set in MainThread"):
            other.submit(x.sum).result()


def test_what_may_rightly_differ_is_no_mismatch():
    # This gives each host other callback keys, and the function other names and source paths.
    for _ in range(HOST):
        jax.jit(lambda: jax.debug.callback(lambda: None))()
    double = custom_partitioning(lambda x: 2 * x)
    double.def_partition(
        lambda mesh, args, out: (mesh, lambda x: 2 * x, out.sharding, (args[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    seen = []
    names = {"jax": jax, "double": double, "seen": seen}
    source = f"def on_{HOST}(x):\n jax.debug.callback(seen.append, x.sum())\n return double(x)"
    exec(compile(source, f"/host{HOST}/model.py", "exec"), names)
    assert_holds(jax.jit(names[f"on_{HOST}"])(spread(VALUES, over())), 2 * VALUES)
    assert seen == ([VALUES.sum()] if HOST == 0 else [])


def test_a_callback_that_raises_on_one_host_fails_the_program_on_all():
    def load(x):
        if HOST == 2:
            raise ValueError("no such file")
        return x

    @jax.jit
    @jax.shard_map(mesh=over().mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
    def step(x):
        return jax.lax.psum(jax.pure_callback(load, x, x), "x")

    x = spread(VALUES, over())
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such file"):
        step(x).block_until_ready()
    assert x.sum() == VALUES.sum()


def test_an_input_that_failed_on_one_host_fails_the_program_on_all():
    def fail(_):
        raise ValueError("bad batch")

    local = np.split(VALUES, jax.device_count())[0]
    shards = [jax.device_put(local, d) for d in jax.local_devices()]
    if HOST == 3:
        shards[1] = jax.jit(lambda x: jax.pure_callback(fail, x, x))(shards[1])
    x = jax.make_array_from_single_device_arrays(VALUES.shape, over(), shards)
    with pytest.raises(jax.errors.JaxRuntimeError, match="bad batch"):
        x.sum().block_until_ready()
    assert spread(VALUES, over()).sum() == VALUES.sum()


def test_a_stored_executable_runs_across_hosts():
    x = spread(VALUES, over())
    stored = serialize_executable.serialize(jax.jit(lambda x: x - x.min(0)).lower(x).compile())
    assert_holds(serialize_executable.deserialize_and_load(*stored)(x), VALUES - VALUES.min(0))


def test_the_engines_arrays_are_not_the_cpu_backends():
    before = len(jax.live_arrays("cpu"))
    total = spread(VALUES, over()).sum().block_until_ready()
    assert (len(jax.live_arrays("cpu")), total) == (before, VALUES.sum())
