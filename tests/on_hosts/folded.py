"""Programs that one host computes for all, on the same pod as programs.py, in fold or dry mode."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback, multihost_utils
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod import plugin
from pocketpod.compat import arrays
from pocketpod.executors.leader.messages import Messenger
from tests.on_hosts.support import assert_holds, over, spread

HOST = jax.process_index()
VALUES = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)
POSITIONS = range(4 * HOST, 4 * HOST + 4)


def each_device(function, in_specs=P("x"), out_specs=P("x")):
    mapped = jax.shard_map(
        mesh=over().mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(mapped(function))


def by_device(x):
    return [np.asarray(shard.data).tolist() for shard in x.addressable_shards]


@pytest.fixture
def sent(monkeypatch):
    """Lists the size of each array that this host sends to another."""
    sizes, send = [], Messenger.send

    def count_and_send(self, hosts, topic, message, arrays=()):
        sizes.extend(array.nbytes for array in arrays)
        send(self, hosts, topic, message, arrays)

    multihost_utils.sync_global_devices("Nobody reads an earlier test's arrays any more.")
    monkeypatch.setattr(Messenger, "send", count_and_send)
    return sizes


@pytest.mark.parametrize("spec", [P(), P("a"), P("b", "a"), P(None, ("b", "a"))])
def test_shards_of_every_dtype_arrive_where_they_belong(spec):
    devices = np.random.default_rng(0).permutation(jax.devices()).reshape(8, 2)
    mesh = Mesh(devices, ("a", "b"))
    values = np.arange(16 * 48).reshape(16, 48) % 7
    tree = [values.astype(dtype) for dtype in (np.complex64, jnp.bfloat16, jnp.int4, bool)]
    tree += [np.zeros((16, 48, 0), np.int32), np.arange(1 << 23, dtype=np.int32).reshape(16, -1)]
    turn = jax.jit(lambda xs: [x[::-1] for x in xs], out_shardings=NamedSharding(mesh, P("a", "b")))
    turned = turn([spread(each, NamedSharding(mesh, spec)) for each in tree])
    for result, each in zip(turned, tree, strict=True):
        assert_holds(result, each[::-1])


def test_a_step_moves_its_batch_and_no_weights_but_at_the_first_call(sent):
    frozen, weights = (spread(np.ones((64, 64), np.float32), over(spec=P())) for _ in range(2))
    step = jax.jit(lambda w, frozen, batch: w + frozen * batch.sum(), donate_argnums=0)
    for _ in range(5):
        weights = step(weights, frozen, spread(VALUES, over())).block_until_ready()
    # The leader sends only what its followers read, which may have begun.
    if HOST > 0:
        assert sorted(sent) == [VALUES.nbytes // 16] * 4 * 5 + [frozen.nbytes] * 2
    assert_holds(weights, np.full((64, 64), 1 + 5 * VALUES.sum(), np.float32))


def test_the_leader_keeps_an_array_for_as_long_as_any_host_does():
    def kept():
        gc.collect()
        for _ in range(2):
            multihost_utils.sync_global_devices("Each launch tells of the arrays that are gone.")
        return len(plugin.active().membership.job.array_server._entries)

    before, many = kept(), jax.jit(lambda x: [x + i for i in range(100)])(spread(VALUES, over()))
    jax.block_until_ready(many)
    many = many if HOST == 2 else []
    assert kept() >= 100 or HOST > 0
    for i, x in enumerate(many):
        assert_holds(x, VALUES + i)
    del many
    assert kept() < before + 10


@pytest.mark.parametrize("keeper", [0, 3])
def test_a_donation_spares_the_copy_that_one_host_has_kept(keeper):
    x = spread(VALUES, over()) + 1
    copy = jax.device_put(x.addressable_data(0), jax.local_devices()[1]) if keeper == HOST else None
    assert_holds(jax.jit(lambda x: -x, donate_argnums=0)(x), -VALUES - 1)
    if keeper == HOST:
        np.testing.assert_array_equal(copy, np.split(VALUES + 1, 16)[4 * HOST])


def test_one_host_may_replace_its_shards_of_a_result():
    x = spread(VALUES, over()) + 1
    shards = [-shard.data if HOST == 2 else shard.data for shard in x.addressable_shards]
    mixed = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    signs = np.repeat([1, 1, -1, 1], 16)[:, None].astype(np.float32)
    assert_holds(mixed[::-1], (signs * (VALUES + 1))[::-1])


def test_replicas_that_differ_between_hosts_keep_their_values():
    """A pod's hosts never compare replicas, which hides the fault of a seed for each host."""
    seeds = spread(np.full(2, HOST, np.int32), over(spec=P()))
    for _ in range(2):
        doubled = 2 * seeds
        assert by_device(doubled) == [[2 * HOST] * 2] * 4
    total = each_device(lambda x: jax.lax.psum(x, "x"), P(), P())(doubled)
    assert by_device(total) == [[4 * 2 * (0 + 1 + 2 + 3)] * 2] * 4
    own = each_device(lambda: jax.lax.axis_index("x"), (), P())()
    assert by_device(own + 1) == [position + 1 for position in POSITIONS]


def test_an_array_passes_between_programs_with_different_leaders():
    x = spread(VALUES, over()) + 1
    if HOST >= 2:
        shards = [shard.data for shard in x.addressable_shards]
        half = jax.make_array_from_single_device_arrays((32, 4), over(2, 3), shards)
        assert half.sum() == (VALUES[32:] + 1).sum()


def test_each_host_calls_back_for_its_own_devices_in_order():
    calls = []

    def load(position, step):
        calls.append((int(position), int(step)))
        return np.full((1,), 100 * HOST + step, jnp.bfloat16)

    def work(_):
        def add(step, total):
            wanted = jax.ShapeDtypeStruct((1,), jnp.bfloat16)
            return total + io_callback(load, wanted, jax.lax.axis_index("x"), step)

        return jax.lax.fori_loop(0, 2, add, jnp.zeros(1))

    totals = each_device(work)(spread(VALUES, over()))
    expected = [sum(float(jnp.bfloat16(100 * (p // 4) + s)) for s in range(2)) for p in range(16)]
    assert_holds(totals, np.float32(expected))
    assert sorted(calls, key=lambda call: call[0]) == [(p, s) for p in POSITIONS for s in range(2)]


@pytest.mark.parametrize("replicas_differ", [False, True])
def test_a_callback_that_is_pinned_to_a_device_runs_on_its_host_alone(replicas_differ):
    calls, there = [], arrays.only(jax.devices()[9])

    @jax.jit(out_shardings=over(spec=P()))
    def total(x, unused):
        note = lambda total: calls.append(float(total)) or np.int32(HOST)  # noqa: E731
        return io_callback(note, jnp.int32(0), x.sum(), sharding=there, ordered=True) + 0 * unused

    unused = spread(np.int32(HOST * replicas_differ), over(spec=P()))
    assert total(spread(VALUES, over()), unused) == 2
    jax.effects_barrier()
    assert calls == [VALUES.sum()] * (HOST == 2)


def test_a_collective_that_only_some_hosts_reach_fails_on_all_and_the_job_goes_on():
    def work(x):
        return jax.lax.cond(jax.lax.axis_index("x") < 8, lambda: jax.lax.psum(x, "x"), lambda: x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="Only some devices of a group"):
        each_device(work)(spread(VALUES, over())).block_until_ready()
    assert spread(VALUES, over()).sum() == VALUES.sum()


def test_what_cannot_be_folded_is_refused_on_every_host():
    double = custom_partitioning(lambda x: 2 * x)
    double.def_partition(
        lambda mesh, args, out: (mesh, lambda x: 2 * x, out.sharding, (args[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    if plugin.active().settings.mode == "fold":
        with pytest.raises(jax.errors.JaxRuntimeError, match="because of custom_partitioning"):
            jax.jit(double)(spread(VALUES, over()))
    else:
        assert_holds(jax.jit(double)(spread(VALUES, over())), 2 * VALUES)
