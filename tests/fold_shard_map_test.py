"""Folded shard_map and pmap bodies agree with the cpu backend, shard by shard."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from pocketpod.compat import xla
from pocketpod.compiler import partitioning
from pocketpod.config import Settings
from tests.support import assert_folds_like_cpu, in_mode, matrix, mesh_on, shard

pytestmark = pytest.mark.usefixtures("folding", "float32_dots")

XY = ("x", "y")
RING = [(i, (i + 1) % 4) for i in range(4)]


@pytest.fixture(autouse=True)
def stays_global(monkeypatch):
    """Forbids folding the partitioned program, which gives the right values too, but slowly."""
    monkeypatch.delattr(partitioning, "as_stablehlo")


@pytest.fixture
def batch_limit(request):
    with in_mode("fold", fold_batch_limit=request.param):
        yield


def check(body, values=None, *, specs=(P(*XY), P(*XY)), tolerance=1e-5, **options):
    values = matrix(16, 32) if values is None else values
    options.setdefault("check_vma", False)

    def program(mesh):
        mapped = jax.shard_map(body, mesh=mesh, in_specs=specs[0], out_specs=specs[1], **options)
        return jax.jit(mapped)(shard(values, mesh))

    assert_folds_like_cpu(program, tolerance=tolerance)


def collectives(x, axis, **groups):
    size = len(groups["axis_index_groups"][0]) if groups else lax.axis_size(axis)
    return [
        *(reduce(x, axis, **groups) for reduce in (lax.psum, lax.pmean, lax.pmax, lax.pmin)),
        lax.all_gather(x, axis, axis=1, tiled=True, **groups),
        lax.all_gather(x, axis, axis=2, **groups).reshape(8, -1),
        lax.psum_scatter(x, axis, scatter_dimension=1, tiled=True, **groups),
        lax.all_to_all(x, axis, 0, 1, tiled=True, **groups),
        lax.all_to_all(x, axis, 1, 1, tiled=True, **groups),
        lax.all_to_all(x.reshape(size, -1), axis, 0, 1, **groups),
    ]


@pytest.mark.parametrize("axis", ["x", "y", XY, XY[::-1]])
@pytest.mark.parametrize("held", [P(*XY), P(None, "y"), P()])
def test_collectives_on_values_that_vary_over_all_some_or_no_axes(axis, held):
    def body(x):
        x = x[:8, :8]
        shift = [(i, i + 1) for i in range(lax.axis_size(axis) - 1)]
        shifted = lax.ppermute(x, tuple(sorted(axis)), shift)
        return [*collectives(x, axis), shifted, x * lax.axis_index(axis)]

    check(body, specs=(held, P(*XY)))


def test_axis_index_groups():
    check(lambda x: collectives(x, "y", axis_index_groups=[[3, 0], [1, 2]]))


@pytest.mark.usefixtures("not_posing")
def test_groups_of_unequal_size():
    uneven = {"axis_index_groups": [[2], [0, 1, 3]]}
    check(lambda x: [reduce(x, "y", **uneven) for reduce in (lax.psum, lax.pmax, lax.pmin)])


@pytest.mark.parametrize(
    "dtype", [jnp.bool, jnp.int8, jnp.uint32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64]
)
def test_collectives_in_other_types(dtype):
    def body(x):
        results = [lax.psum(x, "y"), lax.ppermute(x, "y", RING[:3]), lax.all_gather(x, "x")[1]]
        return results if dtype == jnp.complex64 else [*results, lax.pmax(x, XY), lax.pmin(x, XY)]

    check(body, (np.arange(512).reshape(16, 32) % 7 * 20 - 60).astype(np.int8).astype(dtype))


def test_pmax_and_pmin_treat_nan_as_the_cpu_backend_does():
    values = np.where(matrix(16, 32) > -0.5, np.nan, matrix(16, 32))
    check(lambda x: [lax.pmax(x, "y"), lax.pmin(x, XY[::-1])], values)


def test_scalars_and_empty_arrays():
    def body(x):
        nothing = lax.ppermute(lax.psum(x[:0], "x"), "y", RING)
        return lax.psum(x.sum(), XY), lax.all_gather(nothing, "y", axis=1, tiled=True)

    check(body, specs=(P(*XY), (P(), P(*XY))))


def test_ops_with_and_without_a_batching_rule():
    def body(x):
        i, shared = lax.axis_index("y"), lax.psum(x, XY)
        return [
            jnp.pad(x[::2, ::-1], ((1, 0), (0, 2)), constant_values=3),
            jnp.sort(x, 0) + jnp.argmax(x, 1, keepdims=True) + jnp.cumsum(x, 1),
            lax.dynamic_slice(shared, (3 * i, i - 1), (2, 3)),
            lax.dynamic_update_slice(shared, x[:2, :2], (3 * i, i)),
            lax.bitcast_convert_type(x, jnp.uint8)[..., 3],
            lax.select(i > 1, lax.clamp(0.0, x, i * 0.2), lax.optimization_barrier((x, shared))[1]),
            x.at[jnp.array([1, 1, 5]), i].add(2) + x[i] + lax.top_k(x, 2)[0][:, :1] + lax.erf(x),
            jnp.linalg.cholesky(x @ x.T + jnp.eye(8)),
            jax.random.normal(jax.random.fold_in(jax.random.key(1), i), (2, 2)),
        ]

    check(body)


def test_products_of_operands_that_vary_over_different_axes():
    def body(x):
        by_x, by_y, shared = lax.psum(x, "y"), lax.psum(x, "x"), lax.psum(x, XY)
        pairs = [(x, shared), (shared, x), (x, by_y), (by_x, by_y), (by_y, x), (x, x)]
        products = [
            jnp.einsum("bik,bkj->bij", a.reshape(2, 8, 4), b.reshape(2, 4, 8)) for a, b in pairs
        ]
        sums = [lax.psum((a @ b).T.reshape(4, 16), axis) for a, b in pairs for axis in ("y", XY)]
        return [product.reshape(16, 8) for product in products] + sums

    check(body, tolerance=1e-3)


@pytest.mark.parametrize("batch_limit", [Settings.fold_batch_limit, 0], indirect=True)
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_through_a_scan_whether_batched_or_looped(batch_limit, check_vma):
    weights = matrix(96, 32).reshape(3, 32, 32) / 6

    def loss(weights, x):
        x, _ = lax.scan(
            lambda x, w: (jnp.tanh(x @ w), None), x + weights[0, jnp.argmax(x, 1)], weights
        )
        return jnp.square(x).mean()

    def body(x):
        value, gradient = jax.value_and_grad(loss)(jnp.asarray(weights), x)
        clipped = gradient / jnp.maximum(1, jnp.linalg.norm(gradient.ravel()))
        return lax.pmean((value, gradient, clipped), XY)

    check(body, specs=(P(XY), P()), check_vma=check_vma)


@pytest.mark.parametrize("batch_limit", [Settings.fold_batch_limit, 0], indirect=True)
def test_sums_of_what_loops_with_collectives_collect(batch_limit):

    def body(x):
        def layer(x, scale):
            return lax.psum(x, "y") // 3, x * scale

        def microbatch(total, i):
            return total + lax.scan(layer, x + i, jnp.arange(3))[1], total[0]

        collected, earlier = lax.scan(microbatch, jnp.stack([x] * 3), jnp.arange(2))
        summed = lax.scan(lambda t, i: (microbatch(t, i)[0], None), collected, jnp.arange(2))[0]
        return [lax.psum(value, "x") for value in (summed, earlier, collected)]

    check(body, np.arange(512).reshape(16, 32))


@pytest.mark.parametrize("batch_limit", [0], indirect=True)
def test_float16_terms_that_cancel_on_each_device_do_not_overflow(batch_limit):

    def body(x):
        def step(total, sign):
            return total + sign * (10_000 + 0 * x * lax.pmax(sign, "y")), None

        return lax.psum(lax.scan(step, x, jnp.array([1, -1], x.dtype))[0], XY)

    check(body, np.zeros((16, 32), np.float16))


@pytest.mark.parametrize("batch_limit", [10_000], indirect=True)
def test_a_gradient_that_is_summed_after_a_scan_is_never_held_for_each_device(batch_limit):
    weights, x = np.ones((6, 64, 64), np.float32), np.ones((8, 64), np.float32)

    def loss(weights, x):
        return lax.scan(lambda x, w: (x @ w - lax.pmean(x, XY), None), x, weights)[0].sum()

    @jax.jit
    @jax.shard_map(mesh=mesh_on(), in_specs=(P(), P(XY)), out_specs=P(), check_vma=False)
    def gradient(weights, x):
        return lax.pmean(jax.grad(loss)(weights, x), XY)

    with mock.patch.object(xla, "compile_module", wraps=xla.compile_module) as compile_module:
        gradient(weights, x)
    folded = str(compile_module.call_args.args[0])
    assert "<6x64x64xf32>" in folded
    assert not re.search("<8x(.x)?64x64xf32>", folded)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("CHWN", "OIHW", "HNCW")])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_and_their_gradients(layout, groups):
    def body(x):
        def loss(kernel, images):
            convolve = functools.partial(lax.conv_general_dilated, feature_group_count=groups)
            return jnp.sin(convolve(images, kernel, (1, 2), "SAME", dimension_numbers=layout)).sum()

        kernel = lax.pmean(x, XY)[:4, : 4 // groups].reshape(2, 2, 2 // groups, 2)
        kernel = kernel.transpose(3, 2, 0, 1) if layout[1] == "OIHW" else kernel
        by_kernel, by_images = jax.grad(loss, (0, 1))(kernel, x.reshape(2, 4, 4, 2))
        again = jax.grad(loss)(kernel, 2 * x.reshape(2, 4, 4, 2))
        return lax.psum(by_kernel, XY), lax.psum(again, "y"), by_images

    check(body, tolerance=1e-4)


def test_a_psum_that_only_some_of_equal_groups_reach():
    def body(x):
        total = lambda x: lax.psum(jnp.cumsum(x, 1), "y")  # noqa: E731
        row = lax.axis_index("x")
        return lax.cond(row == 1, total, jnp.sin, x), lax.fori_loop(
            0, row, lambda _, x: total(x), x
        )

    check(body, specs=(P(None, "y"), P(*XY)), tolerance=1e-4)


def test_a_start_index_that_has_wrapped_around_is_past_the_end():
    def body(x):
        start = lax.axis_index("y").astype(jnp.uint64) - 1
        return lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(-x, start, 2), start, 0)

    with jax.enable_x64():
        check(body)


def test_a_nested_region_that_moves_nothing_inside_a_loop():
    def body(x):
        double = jax.shard_map(lambda x: 2 * x, in_specs=P(), out_specs=P(), axis_names={"y"})
        return lax.fori_loop(0, 3, lambda _, x: double(x), x)

    check(body, specs=(P("x"), P("x")), axis_names={"x"})


def test_loops_that_end_at_different_times():
    def body(x):
        def counting(limit, step):
            more = lambda state: state[0] < limit  # noqa: E731
            return lax.while_loop(more, lambda state: (state[0] + 1, step(state[1])), (0, x))[1]

        row, column = lax.axis_index("x"), lax.axis_index("y")
        return [
            counting(column, lambda x: 2 * x),
            counting(column, lambda x: lax.psum(x, "x") + lax.axis_index("x")),
            counting(2 * row, lambda x: lax.pmean(x, "y") + counting(column, jnp.sin)),
            counting(lax.pmax(column, "y"), lambda x: lax.pmean(x, XY) + x),
        ]

    check(body)


def test_columns_of_a_product_pass_through_loops_that_end_at_different_times():
    def body(weights):
        def step(i, state):
            columns, kept = state
            columns = jnp.where(columns > 0, jnp.sin(columns), lax.clamp(-1.0, kept[i // 2], 0.0))
            return columns + weights[i], kept.at[i].set(columns)

        columns = matrix(5, 16) @ weights
        first = columns, jnp.broadcast_to(columns, (4, 5, 4))
        counts = lax.axis_index("y"), lax.pmax(lax.axis_index("y"), "y")
        ends = [lax.fori_loop(0, count, step, first) for count in counts]
        return [x.reshape(-1, 4) for end in ends for x in end]

    check(body, specs=(P(None, XY), P(None, XY)))


def test_rings_that_turn_a_different_number_of_times():
    """The cpu backend hangs on this, since its ppermute waits for devices of other rings too."""

    @jax.jit
    @jax.shard_map(mesh=mesh_on(), in_specs=P(*XY), out_specs=P(*XY), check_vma=False)
    def turn(x):
        return lax.fori_loop(0, lax.axis_index("x") + 1, lambda _, x: lax.ppermute(x, "y", RING), x)

    x = matrix(2, 4)
    np.testing.assert_array_equal(turn(x), [np.roll(x[0], 1), np.roll(x[1], 2)])


def test_branches_that_differ_between_devices():
    def body(x):
        row, column = lax.axis_index("x"), lax.axis_index("y")
        psum = functools.partial(lax.psum, axis_name="x")
        inner = lambda x: lax.cond(column == 3, psum, jnp.cos, x)  # noqa: E731
        return [
            lax.switch(column, [jnp.sin, jnp.exp, jnp.negative], x),
            lax.switch(column, [psum, lambda x: x * lax.axis_index("x"), inner], x),
            lax.cond(row == 5, lambda x: lax.psum(x, "y"), jnp.sin, x),
            lax.cond(lax.psum(x.sum(), XY) > 0, psum, lambda x: lax.pmax(x, "y"), x),
        ]

    check(body)


def test_a_device_outside_a_branch_does_not_run_its_endless_loop():
    def body(x):
        n = lax.axis_index("x").astype(float) - 0.5

        def count_down():
            steps = lax.while_loop(lambda n: n != -0.5 - 3, lambda n: n - 1, n * 2 + 0.5)
            return lax.psum(x, "y") + lax.while_loop(lambda n: n != 0.5, lambda n: n * n, n) + steps

        return lax.cond(n > 0, count_down, lambda: x)

    check(body)


def test_a_pipeline_that_starts_the_same_on_every_device():
    def body(x):
        def stage(carried, _):
            return lax.ppermute(carried + 1, XY, [(i, i + 1) for i in range(7)]), carried[0]

        return lax.scan(stage, x, length=10)

    check(body, specs=(P(), P(*XY)))


def test_partly_manual_and_nested_regions():
    def inner(x):
        return lax.psum(x, "y") + lax.ppermute(x, "y", RING) * lax.axis_index("y")

    def body(x):
        x = lax.with_sharding_constraint(x @ x.T @ x, P(None, "y")) + lax.axis_index("x")
        x = jax.shard_map(inner, in_specs=P("y"), out_specs=P(None, "y"), axis_names={"y"})(x)
        return x + lax.psum(x, "x")

    check(body, specs=(P("x"), P("x")), axis_names={"x"}, check_vma=True, tolerance=1e-3)


def test_a_shard_map_inside_a_loop_and_a_function_that_is_called_twice():
    def program(mesh):
        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=P(*XY), out_specs=P(*XY))
        def rotate(x):
            return lax.ppermute(x, "y", RING)

        steps = lambda x: lax.fori_loop(0, 2, lambda i, x: rotate(x) + i, rotate(x))  # noqa: E731
        return jax.jit(steps)(shard(matrix(), mesh, "y"))

    assert_folds_like_cpu(program)


def test_pmap_on_some_devices_in_any_order():
    def program(mesh):
        def body(x):
            return lax.psum(x, "i") + lax.pshuffle(x, "i", [2, 0, 1]) * lax.axis_index("i")

        return jax.pmap(body, "i", devices=list(mesh.devices.flat[[5, 0, 3]]))(matrix(3, 4))

    assert_folds_like_cpu(program)


def test_two_meshes_over_the_same_devices():
    def program(mesh):
        other = Mesh(mesh.devices.reshape(4, 2), ("a", "b"))
        first = jax.shard_map(
            lambda x: lax.psum(x, "y"), mesh=mesh, in_specs=P(*XY), out_specs=P("x")
        )
        second = jax.shard_map(
            lambda x: lax.pmax(x, "b"), mesh=other, in_specs=P(("b", "a")), out_specs=P("a")
        )
        both = jax.jit(lambda x: second(first(x)), out_shardings=jax.NamedSharding(other, P("a")))
        return both(shard(matrix(), mesh))

    assert_folds_like_cpu(program)


def test_explicit_axes():
    def program(mesh):
        with jax.set_mesh(mesh):
            mapped = jax.shard_map(lambda x: lax.psum_scatter(x, "y", tiled=True), out_specs=P(XY))
            gradient = jax.grad(lambda x: jnp.square(mapped(x)).sum())
            return jax.jit(gradient)(shard(matrix(), mesh, *XY))

    assert_folds_like_cpu(program, AxisType.Explicit)


def test_a_collective_that_only_some_of_its_devices_reach_is_an_error_and_not_a_number():
    @jax.jit
    @jax.shard_map(mesh=mesh_on(), in_specs=P(*XY), out_specs=P(*XY), check_vma=False)
    def program(x):
        return lax.cond(x[0, 0] > 0, lambda: lax.psum(x, "y"), lambda: x)

    ones = np.ones((2, 4), np.float32)
    np.testing.assert_array_equal(program(ones * [[1], [-1]]), ones * [[4], [-1]])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Only some .* all_reduce at .*_test.py:"):
        program(ones * [1, 1, -1, 1]).block_until_ready()
