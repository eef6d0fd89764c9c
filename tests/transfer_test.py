"""What arrives through pocketpod.transfer, with both ends in this process."""

import datetime
import itertools
import threading
import time

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import transfer as jax_transfer
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod import transfer
from tests.support import in_mode, matrix, mesh_on, resident_bytes, shard, structs_like

XY = ("x", "y")
uuids = itertools.count()
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.fixture(scope="module", params=["auto", "tcp"])
def server(request):
    with transfer.start_transfer_server(jax.devices()[0].client, transport=request.param) as server:
        yield server


def send(server, tree, structs):
    uuid = next(uuids)
    server.await_pull(uuid, tree)
    return jax.block_until_ready(server.connect(server.address()).pull(uuid, structs, timeout=60))


def held(x, release):
    """Returns a copy of `x` that is not ready until `release` is set."""

    def wait(x):
        assert release.wait(60)
        return x

    return jax.jit(lambda x: jax.pure_callback(wait, x, x))(x)


@pytest.mark.parametrize("source", ["pocketpod", "cpu"])
@pytest.mark.parametrize("target", ["pocketpod", "cpu"])
def test_a_tree_of_every_kind_of_leaf(server, source, target):
    types = [bool, jnp.int4, jnp.uint8, jnp.float8_e4m3fn, jnp.bfloat16, jnp.int32, jnp.complex64]
    mesh, there = mesh_on(source), mesh_on(target)
    plain = {
        "types": [shard((np.arange(16) % 7).astype(dtype), mesh, "y") for dtype in types],
        "empty": (shard(np.zeros((8, 0)), mesh, "x"), None, np.zeros(0, np.int32)),
        "scalars": [shard(np.float32(3), mesh), 2.5, True, np.int16(-4)],
        "numpy": [matrix()[::-1, ::2], np.arange(8), np.arange(8, dtype=">i4")],
        "large": shard(matrix(512, 1024), mesh, None, XY),
    }
    keys = [shard(jax.random.split(jax.random.key(1, impl=i), 8), mesh, XY) for i in (None, "rbg")]
    on_x = lambda x: NamedSharding(there, P(*["x"][: np.ndim(x)]))  # noqa: E731
    structs = structs_like((plain, keys), on_x)
    got, got_keys = send(server, (plain, keys), structs)
    for array, struct in zip(*map(jax.tree.leaves, ((got, got_keys), structs)), strict=True):
        assert (array.shape, array.dtype) == (struct.shape, struct.dtype)
        assert array.sharding.is_equivalent_to(struct.sharding, array.ndim)
    jax.tree.map(np.testing.assert_array_equal, got, plain)
    np.testing.assert_array_equal(*([*map(jax.random.key_data, k)][1] for k in (got_keys, keys)))
    assert jax.random.bits(got_keys[0][3]) == int(jax.random.bits(keys[0][3]))


@st.composite
def shardings(draw):
    shape = draw(st.sampled_from([(1, 1), (3, 1), (2, 2), (3, 2), (2, 4)]))
    devices = np.array(jax.devices())[draw(st.permutations(range(8)))][: np.prod(shape)]
    places = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    spec = [tuple(a for a, at in zip(XY, places, strict=True) if at == d) for d in range(3)]
    kind = draw(st.sampled_from(["device", "pinned_host", "unpinned_host"]))
    return NamedSharding(Mesh(devices.reshape(shape), XY), P(*spec), memory_kind=kind)


@hypothesis.settings(max_examples=40)
@hypothesis.given(shardings(), shardings(), st.sampled_from([24, 240]))
def test_any_sharding_becomes_any_other(server, source, target, length):
    values = np.arange(24 * 24 * length, dtype=np.int16).reshape(24, 24, length)
    got = send(server, jax.device_put(values, source), structs_like(values, lambda _: target))
    assert got.sharding == target
    for piece in got.addressable_shards:
        np.testing.assert_array_equal(piece.data, values[piece.index])


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_results_of_programs_in_any_layout(server, mode):
    sharding = NamedSharding(mesh_on(), P(*XY))
    column_major = Format(Layout((1, 0)), sharding)
    with in_mode(mode):
        tree = jax.jit(lambda x: (x + 1, x + 2), out_shardings=(sharding, column_major))(matrix())
        structs = [jax.ShapeDtypeStruct((8, 8), "f", sharding=s) for s in (column_major, sharding)]
        got = send(server, tree, tuple(structs))
        assert got[0].format.layout.major_to_minor == (1, 0)
        np.testing.assert_array_equal(increment_in_place(got[1]), matrix() + 2 + 1)
    np.testing.assert_array_equal(got[0], matrix() + 1)


def test_a_struct_may_be_an_array_have_no_sharding_or_explicit_axes(server):
    x = shard(matrix(), mesh_on(axis_type=AxisType.Explicit), *XY)
    weak = jnp.asarray(1.0)
    like, bare, weak = send(server, [x, x, weak], [x, matrix(), jax.eval_shape(lambda: 1.0)])
    assert jax.typeof(like) == jax.typeof(x)
    assert bare.devices() == {jax.devices()[0]}
    assert weak.weak_type
    np.testing.assert_array_equal(bare, like)
    assert send(server, {"none": None}, {"none": None}) == {"none": None}


def test_a_tree_stands_for_its_own_structs(server):
    column_major = Format(Layout((1, 0)), NamedSharding(mesh_on(), P("x")))
    no_gradient = jax.grad(lambda n: 1.0, allow_int=True)(np.arange(3))
    tree = [0, 1.5, jnp.asarray(2.0), jax.device_put(matrix(), column_major), no_gradient]
    with jax.transfer_guard("disallow"):
        got = send(server, tree, tree)
    assert [*map(jax.typeof, got)] == [*map(jax.typeof, tree)]
    assert got[3].format == tree[3].format
    np.testing.assert_array_equal(got[3] * got[1], matrix() * np.float32(1.5))


def test_structs_from_eval_shape_under_a_mesh(server):
    mesh = mesh_on(axis_type=AxisType.Explicit)
    x = shard(matrix(), mesh, *XY)
    with jax.set_mesh(mesh):
        assert send(server, x, jax.eval_shape(lambda: x + 1)).sharding == x.sharding


def test_wide_types_with_x64(server):
    with jax.enable_x64():
        values = np.arange(4) + 2**60
        np.testing.assert_array_equal(send(server, values, values), values, strict=True)


def test_pull_returns_at_once_and_before_its_offer_or_its_values(server):
    release, uuid = threading.Event(), next(uuids)
    pulled = server.connect(server.address()).pull(uuid, structs_like(matrix()))
    doubled = jax.jit(lambda x: 2 * x)
    source = held(matrix(), release)
    server.await_pull(uuid, source)
    result = doubled(pulled)
    assert not pulled.is_ready()
    release.set()
    np.testing.assert_array_equal(result, 2 * matrix())


@pytest.mark.parametrize("platform", ["pocketpod", "cpu"])
@pytest.mark.parametrize("is_ready", [True, False])
def test_an_offer_keeps_the_values_that_it_was_made_with(server, platform, is_ready):
    slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, x: jnp.round(x + 0.1), x))
    host, uuid = np.ones((256, 256), np.float32), next(uuids)
    donated, deleted = (slowly(shard(host.copy(), mesh_on(platform), "x")) for _ in range(2))
    if is_ready:
        jax.block_until_ready((donated, deleted))
    server.await_pull(uuid, (donated, deleted, host))
    deleted.delete()
    host[:] = 7
    assert increment_in_place(donated).min() == 2
    got = server.connect(server.address()).pull(uuid, structs_like((host,) * 3), timeout=60)
    np.testing.assert_array_equal(got, np.ones((3, 256, 256)))


def test_a_replica_arrives_once(server):
    values = np.ones(32 << 20, np.uint8)
    x, everywhere = shard(values, mesh_on()), NamedSharding(mesh_on(), P())
    before = resident_bytes()
    got = send(server, x, structs_like(x, lambda _: everywhere))
    assert resident_bytes() - before < 1.5 * values.nbytes
    assert np.asarray(got.addressable_shards[7].data).all()


def test_a_loop_of_large_pulls_reuses_only_what_was_dropped_and_frees_it_on_closing():
    values = np.arange(9 << 20, dtype=np.int32).repeat(2)
    offered = [jax.device_put(values + i) for i in range(2)]
    with transfer.start_transfer_server(jax.devices()[0].client) as server:

        def pull(i):
            return send(server, offered[i], structs_like(values))

        for i in range(3):
            pull(i % 2).delete()
        first, second = pull(1), pull(0)
        assert np.array_equal(first, values + 1)
        assert np.array_equal(second, values)
        for _ in range(4):
            pull(0).delete()
        while_open = resident_bytes()
    assert while_open - resident_bytes() > values.nbytes / 2


@pytest.mark.parametrize("end", ["pulled", "expired", "cancelled"])
def test_an_offers_memory_is_freed_at_its_end(server, end):
    values, uuid = np.ones(96 << 20, np.uint8), next(uuids)
    before = resident_bytes()
    server.await_pull(uuid, values, timeout=0.5 if end == "expired" else None)
    assert resident_bytes() - before > values.nbytes / 2
    if end == "pulled":
        server.connect(server.address()).pull(uuid, values).block_until_ready().delete()
        server.wait_until_pulled(uuid)
    assert end != "cancelled" or server.cancel(uuid)
    deadline = time.monotonic() + 30
    while resident_bytes() - before > values.nbytes / 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert not server.cancel(uuid)


@pytest.mark.parametrize(
    "timeout",
    [
        lambda: 0.05,
        lambda: np.float32(0.05),
        lambda: datetime.timedelta(milliseconds=50),
        lambda: datetime.datetime.now() + datetime.timedelta(milliseconds=50),
        lambda: datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=1),
    ],
)
def test_each_form_of_timeout_fires(server, timeout):
    pulled = server.connect(server.address()).pull(next(uuids), matrix(), timeout=timeout())
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"DEADLINE_EXCEEDED: .* timed out after 0"
    ):
        pulled.block_until_ready()


def test_the_faster_way_is_taken_unless_either_side_forces_tcp(server):
    for transport in ("auto", "TCP"):
        with transfer.start_transfer_server(jax.devices()[0].client, transport=transport) as other:
            connection, uuid = other.connect(server.address()), next(uuids)
            server.await_pull(uuid, 1)
            assert connection.pull(uuid, np.int32(0)) == 1
            is_local = transport == "auto" and server._settings.local
            assert connection.transport == ("local" if is_local else "tcp")


def test_a_pull_outlives_the_server_that_started_it(server):
    uuid, client = next(uuids), jax.devices()[0].client
    pulled = transfer.start_transfer_server(client).connect(server.address()).pull(uuid, matrix())
    server.await_pull(uuid, matrix())
    np.testing.assert_array_equal(pulled, matrix())


def test_jaxs_own_server_works_on_the_pod():
    def start():
        return jax_transfer.start_transfer_server(
            jax.devices()[0].client, "127.0.0.1:0", ["127.0.0.1:0"], transfer_size=1 << 16
        )

    sender, receiver = start(), start()
    tree = [shard(matrix(256, 256), mesh_on(), *XY) + 1, shard(np.arange(8), mesh_on())]
    sender.await_pull(1, tree)
    connection = receiver.connect(sender.address())
    got = connection.pull(1, structs_like(tree, lambda x: x.sharding))
    jax.tree.map(np.testing.assert_array_equal, got, tree)
