"""Batches of uploads and copies."""

import contextlib
import itertools
import math
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import dispatch
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from pocketpod import plugin
from pocketpod.compat import slicing
from tests.support import attached, in_mode, matrix, mesh_on, resident_bytes, shard

increment = jax.jit(lambda x: x + 1)
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.fixture(params=["spmd", "fold"])
def either_executor(request):
    with in_mode(request.param):
        yield


def half(index, *spec, kind=None):
    mesh = Mesh(mesh_on().devices[index], "y")
    return NamedSharding(mesh, P(*spec), memory_kind=kind)


def unaligned(count):
    return np.zeros(4 * count + 1, np.uint8)[1:].view(np.float32)


@pytest.mark.usefixtures("either_executor")
def test_copies_between_meshes_and_memory_kinds_take_no_memory():
    size = 64 * 2**20
    x = increment(jax.device_put(np.zeros(size, np.uint8), half(0, "y"))).block_until_ready()
    before = resident_bytes()
    targets = [half(1, "y"), half(1, "y", kind="pinned_host"), half(0, "y", kind="unpinned_host")]
    copies = jax.block_until_ready(jax.device_put([x] * 3, targets, may_alias=False))
    assert resident_bytes() - before < size / 2
    x.delete()
    assert all(np.asarray(copy).min() == 1 for copy in copies)


@pytest.mark.usefixtures("either_executor")
def test_a_copy_does_not_wait_for_its_source():
    release = threading.Event()

    def held(x):
        assert release.wait(60)
        return x

    program = jax.jit(lambda x: jax.pure_callback(held, x, x), out_shardings=half(0, "y"))
    source = program(matrix())
    copy = jax.device_put(jax.device_put(source, half(1, "y")), half(0, "y", kind="pinned_host"))
    assert not copy.is_ready()
    result = increment_in_place(source)
    release.set()
    np.testing.assert_array_equal(copy, matrix())
    np.testing.assert_array_equal(result, matrix() + 1)


@pytest.mark.usefixtures("either_executor")
@pytest.mark.parametrize("spec", [(), ("y",), (None, "y")])
@pytest.mark.parametrize("donated", [0, 1])
def test_donating_one_side_of_a_sharded_copy_spares_the_other(spec, donated):
    original = increment(jax.device_put(matrix(), half(0, *spec)))
    sides = [original, jax.device_put(original, half(1, *spec))]
    np.testing.assert_array_equal(increment_in_place(sides.pop(donated)), matrix() + 1 + 1)
    np.testing.assert_array_equal(increment_in_place(sides.pop()), matrix() + 1 + 1)


@pytest.mark.parametrize("count", [4, 2**16])
def test_an_unaligned_array_may_change_between_two_puts(count):
    values, puts = unaligned(count), []
    for last in range(3):
        values[-1] = last
        puts.append(jax.device_put([values, values[::-1]], NamedSharding(mesh_on(), P())))
    values[-1] = -1
    for last, (forwards, backwards) in enumerate(puts):
        assert {float(piece.data[-1]) for piece in forwards.addressable_shards} == {last}
        assert {float(piece.data[0]) for piece in backwards.addressable_shards} == {last}


def test_arrays_that_are_converted_on_their_way_keep_their_own_values():
    arrays = [np.full(2**14, i, np.float64) for i in range(6)]
    put = jax.device_put(arrays, NamedSharding(mesh_on(), P()))
    assert [[float(s.data[0]) for s in x.addressable_shards] for x in put] == [
        [i] * 8 for i in range(6)
    ]


def test_a_replicated_upload_is_stored_once_also_when_a_folded_program_uses_it():
    values = unaligned(16 * 2**20)
    values[:] = 1
    with in_mode("fold"):
        total = jax.jit(jnp.sum).lower(shard(values, mesh_on())).compile()
        before = resident_bytes()
        x = shard(values, mesh_on())
        assert total(x) == len(values)
        assert resident_bytes() - before < 1.5 * values.nbytes


def test_a_mixed_batch_keeps_its_order():
    devices, mesh = jax.devices(), mesh_on()
    host = make_single_device_sharding(devices[6], memory_kind="pinned_host")
    sources = [
        lambda i: np.full(8, i, np.float32),
        lambda i: jax.device_put(np.full(8, i, np.float32), devices[i % 8]),
        lambda i: jax.device_put(np.full(8, i, np.float32), host),
        lambda i: shard(np.full(8, i, np.float32), mesh, "y"),
        lambda i: jax.device_put(np.full(8, i, np.float32), jax.devices("cpu")[1]),
        float,
        np.int32,
    ]
    targets = [make_single_device_sharding(devices[3]), host, half(0), half(1, kind="pinned_host")]
    tree = {i: sources[i % 7](i) for i in range(28)}
    placed = jax.device_put(tree, {i: targets[i % 4] for i in tree})
    for i, x in placed.items():
        assert x.sharding == targets[i % 4]
        for piece in x.addressable_shards:
            np.testing.assert_array_equal(piece.data, np.full(np.shape(tree[i]), i))


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"may_alias": True}, {"may_alias": False}, {"donate": True}], ids=str
)
def test_may_alias_and_donate_act_as_on_the_cpu_backend(options, elsewhere):
    def outcome(platform):
        here, there = jax.devices(platform)[:2]
        x = increment(jax.device_put(matrix(), here))
        y = jax.device_put(x, there if elsewhere else here, **options)
        np.testing.assert_array_equal(y, matrix() + 1)
        was_consumed = x.is_deleted()
        aliases = not was_consumed and x.unsafe_buffer_pointer() == y.unsafe_buffer_pointer()
        return was_consumed, aliases

    assert outcome("pocketpod") == outcome("cpu")


class TestFromOneDeviceToMany:
    @pytest.fixture(autouse=True)
    def _pod(self):
        with attached("v5e-64", hbm="4MiB"):
            yield

    @staticmethod
    def over(*spec, shape=(8, 8)):
        devices = np.array(jax.devices()[::-1][: np.prod(shape)]).reshape(shape)
        return NamedSharding(Mesh(devices, ("x", "y")), P(*spec))

    @pytest.mark.parametrize(
        ("dtype", "spec", "mesh"),
        [
            (np.float32, [("x", "y")], (8, 8)),
            (jnp.bfloat16, ["y", None, "x"], (8, 8)),
            (jnp.int4, [None, "y"], (2, 24)),
            (np.bool_, [None, ("y", "x")], (3, 8)),
            (np.complex64, ["x", "y"], (16, 3)),
        ],
    )
    @pytest.mark.parametrize("source", ["device", "numpy"])
    def test_each_device_gets_its_shard(self, dtype, spec, mesh, source):
        values = np.random.default_rng(0).integers(-4, 4, (64, 24, 8)).astype(dtype)
        x, target = jax.device_put(values, jax.devices()[5]), self.over(*spec, shape=mesh)
        with jax.transfer_guard("disallow"):
            y = jax.device_put(x if source == "device" else values, target)
        x.delete()
        assert y.sharding == target
        for piece in y.addressable_shards:
            np.testing.assert_array_equal(piece.data, values[piece.index], strict=True)

    def test_it_compiles_nothing_and_a_folded_program_takes_it_without_a_copy(self, monkeypatch):
        with attached("v5e-64", hbm="1GiB"):
            values, target = matrix(4096, 4096), self.over("x", "y")
            total = jax.jit(jnp.max, in_shardings=target).lower(values).compile()
            x = jax.device_put(values)
            monkeypatch.delattr(type(plugin.active().engine), "compile")
            before = resident_bytes()
            y = jax.device_put(x, target)
            assert float(total(y)) == values.max()
            assert resident_bytes() - before < values.nbytes / 2

    @pytest.mark.usefixtures("either_executor")
    @pytest.mark.parametrize("donated", [0, 1])
    def test_donating_one_side_spares_the_other(self, donated):
        source = increment(matrix(64))
        sides = [source, jax.device_put(source, self.over("x", "y", shape=(4, 8)))]
        np.testing.assert_array_equal(increment_in_place(sides.pop(donated)), matrix(64) + 1 + 1)
        np.testing.assert_array_equal(increment_in_place(sides.pop()), matrix(64) + 1 + 1)

    def test_the_source_may_be_a_shard_or_have_a_layout(self):
        values, target = matrix(128, 64), self.over("x", "y")
        strided = increment(jax.device_put(values, self.over(None, "x"))).addressable_shards[9]
        np.testing.assert_array_equal(
            jax.device_put(strided.data, target), values[strided.index] + 1
        )
        by_column = Format(Layout((1, 0)), make_single_device_sharding(jax.devices()[0]))
        np.testing.assert_array_equal(
            jax.device_put(jax.device_put(values, by_column), target), values
        )

    @pytest.mark.parametrize("spec", [[("x", "y")], ["x"]])
    def test_the_hbm_is_charged_as_for_jaxs_own_program(self, spec, monkeypatch):
        def stats():
            with attached("v5e-64"):
                y = jax.device_put(jax.device_put(matrix(512, 128)), self.over(*spec))
                found = [each.memory_stats() for each in y.block_until_ready().devices()]
                return sorted((each["bytes_in_use"], each["peak_bytes_in_use"]) for each in found)

        ours = stats()
        monkeypatch.setattr(slicing, "_MIN_SHARDS", math.inf)
        assert ours == stats()

    def test_the_transfer_guard_sees_a_copy_between_devices(self):
        x = jax.device_put(matrix(64))
        with (
            jax.transfer_guard_device_to_device("disallow_explicit"),
            pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed device-to-device"),
        ):
            jax.device_put(x, self.over("x"))

    @pytest.mark.parametrize("fails", [False, True])
    def test_it_waits_for_nothing_and_passes_an_error_on(self, fails):
        release = threading.Event()

        def held(x):
            assert release.wait(60)
            assert not fails, "broken source"
            return x

        source = jax.jit(lambda x: jax.pure_callback(held, x, x))(matrix(64))
        copy = jax.device_put(source, self.over("x", "y"))
        assert not copy.is_ready()
        increment_in_place(source)
        release.set()
        with pytest.raises(Exception, match="broken source") if fails else contextlib.nullcontext():
            np.testing.assert_array_equal(np.asarray(copy), matrix(64))
        dispatch.runtime_tokens.clear()  # They would raise the callback's error again.

    def test_the_source_device_needs_room_for_the_slices_and_keeps_none(self):
        rows, first = self.over(("x", "y")), jax.devices()[0]
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.* 3.0 MiB more"):
            jax.device_put(jax.device_put(matrix(6144, 128)), rows)
        x = jax.device_put(matrix(512, 128))
        before = first.memory_stats()["bytes_in_use"]
        y = jax.device_put(x, rows).block_until_ready()
        assert first.memory_stats()["bytes_in_use"] - before == y.nbytes // 64

    def test_a_dry_run_moves_what_it_has_computed_and_what_it_has_not(self):
        with attached("v5e-64", mode="dry", dry_limit="128KiB"):
            rows = self.over(("x", "y"))
            small, large = (jax.device_put(jnp.asarray(matrix(n, 64)), rows) for n in (64, 1024))
            np.testing.assert_array_equal(small, matrix(64, 64))
            with pytest.raises(jax.errors.JaxRuntimeError, match="was not computed"):
                np.asarray(large.addressable_data(3))


class TestFromNumPyToMany:
    over = staticmethod(TestFromOneDeviceToMany.over)

    @pytest.fixture(autouse=True)
    def _pod(self):
        with attached("v5e-64"):
            yield

    def test_a_folded_program_needs_no_second_copy(self):
        values, target = matrix(4096, 4096), self.over("y", "x")
        total = jax.jit(jnp.max, in_shardings=target).lower(values).compile()
        before = resident_bytes()
        x = jax.device_put(values, target)
        assert float(total(x)) == values.max()
        assert resident_bytes() - before < 1.5 * values.nbytes

    def test_a_step_that_donates_many_uploads_does_not_hold_them_twice(self):
        values, target = matrix(4096, 2048), self.over("x", "y")
        tree = [jax.device_put(values, target) for _ in range(16)]
        step = jax.jit(lambda tree: [x + 1 for x in tree], donate_argnums=0).lower(tree).compile()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resident_bytes()
        tree = jax.block_until_ready(step(tree))
        status = Path("/proc/self/status").read_text()
        assert 1024 * int(status.split("VmHWM:")[1].split()[0]) - before < 8 * values.nbytes
        np.testing.assert_array_equal(tree[-1], values + 1)

    def test_neither_a_later_write_nor_a_donation_shows_on_the_other_side(self):
        values = matrix(64)
        x = jax.device_put(values[::-1], self.over("x"))
        copy = jax.device_put(x, self.over("x"), may_alias=False)
        values[:] = 0
        np.testing.assert_array_equal(increment_in_place(x), matrix(64)[::-1] + 1)
        np.testing.assert_array_equal(copy, matrix(64)[::-1])

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_replicas_that_differ_keep_their_values(self, dtype):
        counter, target = itertools.count(), self.over("x")
        x = jax.make_array_from_callback((8,), target, lambda _: np.full(1, next(counter), dtype))
        assert [float(piece.data[0]) for piece in x.addressable_shards] == [*range(64)]

    def test_an_array_that_does_not_fit_in_hbm_is_never_copied(self):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"no room for f32\[262144,262144\]"):
            jax.device_put(np.broadcast_to(np.float32(1), (2**21, 2**21)), self.over("x", "y"))
