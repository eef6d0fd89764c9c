"""Whole programs under the fold executor, and arrays on their way between executors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod.compat import xla
from tests.support import (
    assert_folds_like_cpu,
    assert_same_shards,
    in_mode,
    matrix,
    mesh_on,
    shard,
)

pytestmark = pytest.mark.usefixtures("folding", "float32_dots")

XY = ("x", "y")
increment = jax.jit(lambda x: x + 1)


def layer(x, w):
    return jnp.tanh(x @ w), (x * x).sum(0), jnp.sort(x, 0)[::2]


def addresses(x):
    return [piece.data.unsafe_buffer_pointer() for piece in x.addressable_shards]


def differing_replicas(mesh):
    """Returns an array that is split over x, and falsely claims to be replicated over y."""
    pieces = [jax.device_put(matrix(4, 8) * d.id, d) for d in mesh.devices.flat]
    return jax.make_array_from_single_device_arrays((8, 8), NamedSharding(mesh, P("x")), pieces)


@pytest.mark.parametrize("spec", [XY, XY[::-1], (None, XY), ("y",), ()])
def test_values_and_shardings_are_the_cpu_backends(spec):
    assert_folds_like_cpu(
        lambda mesh: jax.jit(layer)(shard(matrix(16, 8), mesh, *spec), shard(matrix(), mesh, "y"))
    )


def test_random_bits_linear_algebra_and_gradients():
    def step(key, x):
        noise = jax.random.normal(key, x.shape)
        loss = lambda x: jnp.linalg.slogdet(x @ x.T + jnp.eye(8))[1]  # noqa: E731
        return jax.random.bits(key, (8, 8)) + x.astype(jnp.uint32), jax.grad(loss)(x + noise)

    def program(mesh):
        return jax.jit(step)(shard(jax.random.key(3), mesh), shard(abs(matrix()), mesh, *XY))

    assert_folds_like_cpu(program, tolerance=1e-4)


def test_a_mesh_over_part_of_the_pod():
    def program(mesh):
        part = Mesh(mesh.devices[:, [3, 0, 1]], XY)
        return jax.jit(layer)(shard(matrix(12, 6), part, *XY), shard(matrix(6, 6), part, "y"))

    assert_folds_like_cpu(program)


def test_scalars_empty_arrays_and_narrow_types():
    def program(mesh):
        values = (np.float32(2), np.zeros((8, 0)), np.arange(64).reshape(8, 8).astype(jnp.int4))
        arrays = [shard(x, mesh, *XY[: np.ndim(x)]) for x in values]
        return jax.jit(lambda xs: [x + x for x in xs])(arrays)

    assert_folds_like_cpu(program)


def test_the_text_is_still_the_partitioned_program():
    x = shard(matrix(), mesh_on(), None, "y")
    compiled = jax.jit(lambda x: x @ x.T, out_shardings=NamedSharding(mesh_on(), P())).lower(x)
    assert " all-reduce(" in compiled.compile().as_text()


def test_a_loop_of_donating_steps_stays_in_one_array():
    step = jax.jit(lambda x: x * 2, donate_argnums=0)
    x = increment(shard(matrix(), mesh_on(), XY))
    assert np.diff(addresses(increment(x))).tolist() == [8 * 4] * 7
    x = step(x)
    start = x.addressable_data(0).unsafe_buffer_pointer()
    for _ in range(3):
        x = step(x)
    assert x.addressable_data(0).unsafe_buffer_pointer() == start
    np.testing.assert_array_equal(x, (matrix() + 1) * 16)


@pytest.mark.parametrize("kept", ["shard", "copy", "numpy"])
@pytest.mark.usefixtures("not_posing")
def test_donation_spares_whatever_else_sees_the_array(kept):
    x = increment(shard(matrix(), mesh_on(), "x"))
    other = {
        "shard": lambda: jax.device_put(x.addressable_data(5), jax.devices()[0]),
        "copy": lambda: shard(x, Mesh(mesh_on().devices[::-1], XY), "x"),
        "numpy": lambda: np.from_dlpack(x.addressable_data(5)),
    }[kept]()
    doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(x)
    np.testing.assert_array_equal(doubled, (matrix() + 1) * 2)
    np.testing.assert_array_equal(other, (matrix() + 1)[-len(other) :])


@pytest.mark.usefixtures("not_posing")
def test_layouts_and_memory_kinds():
    sharding = NamedSharding(mesh_on(), P(*XY))
    column_major, host = Format(Layout((1, 0)), sharding), sharding.with_memory_kind("pinned_host")
    x = jax.device_put(matrix(8, 12), column_major)
    y, z = jax.jit(lambda x: (x + 1, x * 2), out_shardings=(column_major, host))(x)
    assert (y.format.layout.major_to_minor, z.sharding.memory_kind) == ((1, 0), "pinned_host")
    exported = np.from_dlpack(y.addressable_data(1))
    np.testing.assert_array_equal(exported, matrix(8, 12)[:4, 3:6] + 1)
    np.testing.assert_array_equal(increment(jax.device_put(z, sharding)), matrix(8, 12) * 2 + 1)
    np.testing.assert_array_equal(increment(y), matrix(8, 12) + 1 + 1)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_arrays_pass_between_folded_and_spmd_programs(donate):
    x, steps = shard(matrix(), mesh_on(), None, "y"), {}
    for mode in ("fold", "spmd"):
        with in_mode(mode):
            steps[mode] = jax.jit(lambda x: x * 2, donate_argnums=donate).lower(x).compile()
    for mode in ("fold", "spmd", "spmd", "fold", "fold"):
        x = steps[mode](x)
    np.testing.assert_array_equal(increment(x.addressable_data(2)), matrix()[:, 4:6] * 32 + 1)
    np.testing.assert_array_equal(x, matrix() * 32)


def test_an_argument_whose_replicas_differ_keeps_them():
    def program(mesh):
        step, x = jax.jit(lambda x, y: (x * y, x.sum(0))), differing_replicas(mesh)
        ordinary = shard(matrix(), mesh, "x")
        first = step(x, ordinary)
        return first, step(ordinary, ordinary), step(ordinary, first[0]), increment(first[1])

    assert_folds_like_cpu(program)


def test_a_result_whose_replicas_differ_keeps_them():
    def program(mesh):
        @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        def untrue(x):
            return x * lax.axis_index("y")

        step = jax.jit(lambda x: (untrue(x), untrue(x).T @ x), donate_argnums=0)
        x, product = step(shard(matrix(), mesh, "x"))
        return product, step(x)

    assert_folds_like_cpu(program)


def test_differing_replicas_survive_the_way_from_spmd():
    with in_mode("spmd"):
        x = increment(differing_replicas(mesh_on()))
    assert_same_shards(increment(x), increment(increment(differing_replicas(mesh_on("cpu")))))


def test_unreduced_and_reduced_axes():
    def program(mesh):
        with jax.set_mesh(mesh):
            x, w = shard(matrix(), mesh, *XY), shard(matrix(8, 4), mesh, "y")
            product = functools.partial(jnp.dot, out_sharding=P("x", unreduced={"y"}))
            partial = jax.jit(product)(x, w)
            total = jax.jit(lambda p: jax.reshard(p + p, P("x")))(partial)
            inside = jax.jit(lambda x, w: jax.reshard(product(x, w), P()))(x, w)

            @jax.shard_map(out_specs=P("x", unreduced={"y"}))
            def mapped(x, w):
                return lax.pcast(x @ lax.pcast(w, "x", to="varying"), "y", to="unreduced")

            weights = jax.reshard(w, P(reduced={"x"}))
            loss = lambda w, x: jnp.sin(x @ w).sum()  # noqa: E731
            gradient = jax.jit(jax.grad(loss))(weights, jax.reshard(x, P("x")))
            return partial, total, inside, jax.jit(mapped)(x, w), gradient

    assert_folds_like_cpu(program, AxisType.Explicit)


def test_inspect_array_sharding_sees_the_partitioners_choice():
    def seen_on(mesh):
        seen = []

        def program(x):
            jax.debug.inspect_array_sharding(x.T * 2, callback=seen.append)
            return x

        jax.jit(program)(shard(matrix(), mesh, *XY))
        return [sharding.shard_shape((8, 8)) for sharding in seen]

    assert seen_on(mesh_on()) == seen_on(mesh_on("cpu")) == [(2, 4)]


@pytest.mark.parametrize("mode", ["fold", "spmd"])
def test_a_value_that_is_only_inspected_still_decides_shardings_and_is_seen_once(mode):
    def run(mesh):
        seen = []

        def program(x, z, differing):
            y = x * 2
            jax.debug.inspect_array_sharding(y + z, callback=seen.append)
            return y, differing + 1

        arguments = shard(matrix(), mesh), shard(matrix(), mesh, "y"), differing_replicas(mesh)
        results = jax.jit(program)(*arguments)
        assert len(seen) == 1
        return results, increment(results[0])

    with in_mode(mode):
        assert_folds_like_cpu(run)


def test_programs_that_gspmd_partitions():
    def program(mesh):
        mapped = jax.shard_map(
            lambda x: lax.psum(x, "y") * lax.axis_index("y"),
            mesh=mesh,
            in_specs=P(*XY),
            out_specs=P(*XY),
        )
        x = shard(matrix(), mesh, *XY)
        return jax.jit(layer)(x, x), jax.jit(lambda x: mapped(x @ x))(x)

    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert_folds_like_cpu(program)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("loaded_in", ["fold", "spmd"])
def test_a_saved_executable_runs_in_either_mode(monkeypatch, loaded_in):
    x, program = shard(matrix(), mesh_on(), *XY), jax.jit(lambda x, w: layer(x, w)[:2])
    saved = serialize_executable.serialize(program.lower(x, x).compile())
    with in_mode(loaded_in), monkeypatch.context() as patch:
        if loaded_in == "fold":  # The saved code is complete, so nothing is compiled.
            patch.delattr(xla, "compile_module")
        loaded = serialize_executable.deserialize_and_load(*saved)
    on_cpu = shard(matrix(), mesh_on("cpu"), *XY)
    assert_same_shards(loaded(x, x), program(on_cpu, on_cpu))


@pytest.mark.parametrize("mode", ["fold", "spmd"])
def test_a_sort_is_saved_even_where_its_machine_code_cannot_be(mode):
    x = shard(matrix(), mesh_on(), *XY)
    with in_mode(mode):
        saved = serialize_executable.serialize(jax.jit(lambda x: jnp.sort(x)).lower(x).compile())
        loaded = serialize_executable.deserialize_and_load(*saved)
    np.testing.assert_array_equal(loaded(x), np.sort(matrix()))


@pytest.mark.parametrize("mode", ["fold", "spmd"])
def test_a_loaded_executable_can_be_saved_and_loaded_again(mode):
    x = shard(matrix(), mesh_on(), *XY)
    with in_mode(mode):
        compiled = jax.jit(lambda x: x - x.min(0)).lower(x).compile()
        for _ in range(2):
            compiled = serialize_executable.deserialize_and_load(
                *serialize_executable.serialize(compiled)
            )
    np.testing.assert_array_equal(compiled(x), matrix() - matrix().min(0))


def test_a_loaded_executable_takes_replicas_that_differ():
    saved = serialize_executable.serialize(increment.lower(differing_replicas(mesh_on())).compile())
    ours = serialize_executable.deserialize_and_load(*saved)(differing_replicas(mesh_on()))
    assert_same_shards(ours, increment(differing_replicas(mesh_on("cpu"))))
