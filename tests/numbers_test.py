"""While posing, dots round as on a TPU, empty arrays hold no zeros, and top-k is approximate."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental import serialize_executable
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import pocketpod
from tests.support import attached, each_device, in_mode, mesh_on, on_host, shard

BFLOAT16 = ml_dtypes.bfloat16
DEFAULT, HIGH, HIGHEST = lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST


@pytest.fixture(params=["spmd", "fold", "dry"])
def mode(request):
    with in_mode(request.param):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def exact(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def high(x):
    if np.iscomplexobj(x):
        return high(x.real) + 1j * high(x.imag)
    return exact(np.asarray(x).astype(np.float32).astype(BFLOAT16))


def low(x):
    return high(exact(x) - high(x))


def two_terms(x):
    return high(x) + low(x)


def one_pass(product, a, b):
    return product(high(a), high(b))


def three_passes(product, a, b):
    return product(high(a), high(b)) + product(high(a), low(b)) + product(low(a), high(b))


def in_full(product, a, b):
    return product(exact(a), exact(b))


def assert_close(actual, expected):
    """Allows for a short sum in float32. A pass more or less is several times as much."""
    np.testing.assert_allclose(exact(actual), expected, 0, 4e-7 * np.abs(expected).max())


A, B = normal(16, 8), normal(8, 24)


def test_a_product_has_the_digits_that_a_tpu_printed():
    """The figures are from jax-ml/jax 9973."""
    x = jnp.array([[0.3744, 0.1656], [0.4707, 0.1663]])
    y = jnp.array([[0.3946, 0.1186], [0.1569, 0.3145]])
    printed = [[0.17405128, 0.09669876], [0.21180916, 0.10805416]]
    np.testing.assert_allclose(x @ y, printed, rtol=1e-7)


@pytest.mark.parametrize(
    ("precision", "oracle"),
    [
        (None, one_pass),
        ("high", three_passes),
        ("highest", in_full),
        ("BF16_BF16_F32", one_pass),
        ("BF16_BF16_F32_X3", three_passes),
        ("BF16_BF16_F32_X6", in_full),
    ],
)
def test_the_precision_decides_the_passes(precision, oracle):
    expected = oracle(np.matmul, A, B)
    assert_close(jnp.dot(A, B, precision=precision), expected)
    with jax.default_matmul_precision(precision):
        assert_close(jnp.dot(A, B), expected)


def test_three_passes_leave_out_the_product_of_the_low_terms():
    x = np.diag(np.float32([1 + 2**-9] * 2))
    assert jnp.dot(x, x, precision=HIGH)[0, 0] == 1 + 2**-8
    assert jnp.dot(x, x, precision=HIGHEST)[0, 0] == 1 + 2**-8 + 2**-18


@pytest.mark.parametrize("pair", [(DEFAULT, HIGHEST), (HIGH, DEFAULT), (HIGHEST, HIGH)], ids=str)
def test_each_operand_has_its_own_precision(pair):
    kept = {DEFAULT: high, HIGH: two_terms, HIGHEST: exact}
    assert_close(lax.dot(A, B, precision=pair), kept[pair[0]](A) @ kept[pair[1]](B))


@pytest.mark.parametrize("precision", [DEFAULT, HIGH])
def test_infinities_and_nans_go_where_they_would_in_float32(precision):
    special = np.float32([[np.inf, 1], [-np.inf, 1], [np.nan, 1], [np.inf, -np.inf], [1, 1]])
    # The low terms of these are zero, negative and positive.
    plain = np.float32([[1, 1 - 2**-10, 1 + 2**-10, 0], [1, 1, 1, 1]])
    for a, b in ((special, plain), (plain.T, special.T)):
        with np.errstate(invalid="ignore"):
            expected = (a[:, :, None] * b).sum(1)
        np.testing.assert_allclose(jnp.dot(a, b, precision=precision), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (BFLOAT16, np.float32),
        (np.float16, np.float16),
        (np.int32, np.float32),
        (ml_dtypes.int4, BFLOAT16),
        (ml_dtypes.float8_e4m3fn, np.float32),
    ],
)
def test_other_types_reach_the_matrix_unit_as_bfloat16(lhs, rhs):
    a, b = (A * (1000 if lhs is np.int32 else 2)).astype(lhs), B.astype(rhs)
    assert_close(lax.dot(a, b, preferred_element_type=np.float32), one_pass(np.matmul, a, b))


@pytest.mark.parametrize(("precision", "oracle"), [(DEFAULT, one_pass), (HIGH, three_passes)])
def test_complex_numbers_are_rounded_in_both_parts(precision, oracle):
    a, b = A + 1j * normal(16, 8, seed=1), B + 1j * normal(8, 24, seed=1)
    assert_close(jnp.dot(a, b, precision=precision), oracle(np.matmul, a, b))


def test_integers_and_float64_keep_their_digits():
    a, b = (A * 1000).astype(np.int32), (B * 10).astype(np.int8)
    np.testing.assert_array_equal(lax.dot(a, b), a @ b, strict=True)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jnp.dot(exact(A), exact(B)), exact(A) @ exact(B), rtol=1e-12)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_a_narrow_result_is_summed_in_float32(dtype):
    # A sum in the result's type would get stuck at 256 or 2,048.
    ones, narrow = np.ones((2, 4096), dtype), np.float16 if dtype is np.float16 else BFLOAT16
    assert lax.dot(ones, ones.T, preferred_element_type=narrow)[0, 0] == 4096


@pytest.mark.parametrize(
    ("formula", "lhs", "rhs", "oracle"),
    [
        ("k,k", (8,), (8,), in_full),
        ("mk,k->m", (4, 8), (8,), in_full),
        ("amk,kn->amn", (1, 1, 8), (8, 4), in_full),
        ("bmk,bk->bm", (2, 4, 8), (2, 8), in_full),
        ("amk,kn->amn", (1, 2, 8), (8, 4), one_pass),
        ("m,n->mn", (4,), (8,), one_pass),
    ],
)
def test_only_a_product_with_a_vector_is_float32(formula, lhs, rhs, oracle):
    a, b = normal(*lhs), normal(*rhs, seed=1)
    assert_close(jnp.einsum(formula, a, b), oracle(functools.partial(np.einsum, formula), a, b))


def test_a_dot_on_the_host_keeps_its_digits(mode):
    multiply = jax.jit(lambda a, b: a @ b)
    on_the_host, on_the_chip = jax.jit(lambda a, b: (on_host(multiply)(a, b), multiply(a, b)))(A, B)
    assert_close(on_the_host, exact(A) @ exact(B))
    assert_close(on_the_chip, one_pass(np.dot, A, B))


def test_an_algorithm_holds_for_vectors_and_outer_products_too():
    assert_close(jnp.dot(A, A[0], precision="BF16_BF16_F32"), one_pass(np.dot, A, A[0]))
    outer = jnp.einsum("m,n->mn", A[0], B[0], precision="BF16_BF16_F32_X3")
    assert_close(outer, three_passes(np.outer, A[0], B[0]))


@pytest.mark.parametrize(("precision", "oracle"), [(DEFAULT, one_pass), (HIGH, three_passes)])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_round_as_dots_do(precision, oracle, groups):
    def in_numpy(image, kernel):
        windows = np.lib.stride_tricks.sliding_window_view(image, 3, axis=2)
        split = windows.reshape(2, groups, -1, 7, 3), kernel.reshape(groups, -1, 4 // groups, 3)
        return np.einsum("ngcxw,gocw->ngox", *split).reshape(2, 6, 7)

    image, kernel = normal(2, 4, 9), normal(6, 4 // groups, 3)
    options = {"feature_group_count": groups, "precision": precision}
    result = lax.conv_general_dilated(image, kernel, (1,), "VALID", **options)
    assert_close(result, oracle(in_numpy, image, kernel))


@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize(("precision", "oracle"), [(DEFAULT, one_pass), (HIGH, three_passes)])
@pytest.mark.parametrize("is_mapped", [False, True], ids=["jit", "shard_map"])
def test_a_scan_and_its_gradient_are_rounded_in_every_mode(precision, oracle, is_mapped):
    def layers(x, weights):
        return lax.map(lambda w: jnp.dot(x, w, precision=precision), weights)

    mesh, rows = mesh_on(), ("x", "y")
    if is_mapped:
        layers = jax.shard_map(layers, mesh=mesh, in_specs=(P(rows), P()), out_specs=P(None, rows))

    @jax.jit
    def both_ways(x, weights, cotangent):
        y, pull_back = jax.vjp(functools.partial(layers, x), weights)
        return y, *pull_back(cotangent)

    weights, cotangent = normal(3, 8, 24), normal(3, 16, 24)
    y, gradient = both_ways(shard(A, mesh, rows), weights, cotangent)
    assert_close(y, oracle(np.matmul, A, weights))
    assert_close(gradient, oracle(np.matmul, A.T, cotangent))


@pytest.mark.usefixtures("mode")
def test_a_sum_that_is_left_unreduced_is_rounded():
    mesh = mesh_on(axis_type=AxisType.Explicit)
    a, b = shard(A, mesh, None, "y"), shard(B, mesh, "y")
    with jax.set_mesh(mesh):
        partial = jnp.dot(a, b, precision=HIGH, out_sharding=P(unreduced={"y"}))
        assert_close(jax.reshard(partial, P()), three_passes(np.matmul, A, B))


def test_nothing_is_rounded_on_cpu_devices_or_without_posing():
    assert_close(jnp.dot(jax.device_put(A, jax.devices("cpu")[0]), B), in_full(np.matmul, A, B))
    with attached("v5e-8", pose_as_tpu=False):
        assert_close(jnp.dot(A, B), in_full(np.matmul, A, B))
        assert not np.asarray(lax.empty((4,), np.float32)).any()
        x = normal(4, 4096)
        np.testing.assert_array_equal(lax.approx_max_k(x, 64, recall_target=0.5)[0], best(x, 64))


def test_an_exported_function_is_rounded():
    exported = jax.export.export(jax.jit(jnp.dot), platforms=["tpu"])(A, B)
    assert_close(exported.call(A, B), one_pass(np.matmul, A, B))


@pytest.mark.parametrize(("poses", "oracle"), [(True, one_pass), (False, in_full)])
def test_a_saved_executable_rounds_as_it_did_when_it_was_compiled(poses, oracle):
    with attached("v5e-8", mode="spmd", pose_as_tpu=poses):
        compiled = jax.jit(jnp.dot).lower(shard(A, mesh_on(), "x"), B).compile()
        saved = serialize_executable.serialize(compiled)
    for mode in ("spmd", "fold"):  # The first takes the saved code, and the second compiles again.
        with attached("v5e-8", mode=mode, pose_as_tpu=not poses):
            loaded = serialize_executable.deserialize_and_load(*saved)
            assert_close(loaded(shard(A, mesh_on(), "x"), B), oracle(np.matmul, A, B))


def multiply(a_ref, b_ref, out_ref, precision=None):
    out_ref[...] = jnp.dot(a_ref[...], b_ref[...], precision=precision)


@pytest.mark.parametrize("interpret", [False, True, pltpu.InterpretParams()], ids=str)
@pytest.mark.parametrize(
    ("rows", "precision", "oracle"),
    [(8, None, one_pass), (1, None, one_pass), (8, HIGHEST, in_full)],
)
def test_a_kernel_rounds_every_product(interpret, rows, precision, oracle):
    a, b = normal(rows, 8), normal(8, 128)
    kernel = functools.partial(multiply, precision=precision)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((rows, 128), a.dtype), interpret=interpret)
    assert_close(call(a, b), oracle(np.matmul, a, b))


def test_a_kernel_keeps_the_digits_of_a_product_with_a_vector():
    a, b = normal(8, 128), normal(128)
    call = pl.pallas_call(multiply, jax.ShapeDtypeStruct((8,), a.dtype))
    assert_close(call(a, b), in_full(np.matmul, a, b))


@pytest.mark.parametrize(
    ("cores", "poses", "oracle"), [(1, True, one_pass), (2, True, one_pass), (1, False, in_full)]
)
def test_a_kernel_on_a_mesh_of_cores_rounds_while_posing(cores, poses, oracle):
    a, b = normal(8, 8), normal(8, 128)

    def body(a_ref, b_ref, out_ref):
        def part(*copies):
            pltpu.sync_copy((a_ref, b_ref), copies[:2])
            multiply(*copies)
            pltpu.sync_copy(copies[2], out_ref.at[lax.axis_index("core")])

        pl.run_scoped(part, *(pltpu.VMEM(x.shape, x.dtype) for x in (a, b, b)))

    make_mesh = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
    mesh = make_mesh(axis_name="core", num_cores=cores)
    with attached("v5e-8", pose_as_tpu=poses):
        kernel = pl.kernel(body, jax.ShapeDtypeStruct((cores, 8, 128), a.dtype), mesh=mesh)
        assert_close(jax.jit(kernel)(a, b)[-1], oracle(np.matmul, a, b))


def collectives_in(compiled):
    return sorted(re.findall(r" (all-\w+|collective-permute)\(", compiled.as_text()))


@pytest.mark.parametrize("precision", [DEFAULT, HIGH])
def test_rounding_changes_no_sharding_collective_or_cost(precision):
    def compile_at(precision):
        def loss(up, down, x):
            hidden = jnp.tanh(jnp.dot(x, up, precision=precision))
            return jnp.square(jnp.dot(hidden, down, precision=precision)).sum()

        mesh = mesh_on()
        up, down = shard(normal(32, 64), mesh, None, "y"), shard(normal(64, 32), mesh, "y")
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(up, down, shard(normal(16, 32), mesh, "x"))
        return lowered.compile(), pocketpod.analyze(lowered)

    (ours, our_analysis), (unrounded, analysis) = compile_at(precision), compile_at(HIGHEST)
    assert ours.output_shardings == unrounded.output_shardings
    assert collectives_in(ours) == collectives_in(unrounded) != []
    assert ours.cost_analysis() == unrounded.cost_analysis()
    assert str(ours.memory_analysis()) == str(unrounded.memory_analysis())
    assert our_analysis.hbm_traffic_bytes == analysis.hbm_traffic_bytes


@pytest.mark.parametrize(
    "specs",
    [
        [("x", None), ("y", None), (None, "z")],
        [(None, None), ("x", None), ("z", "y")],
        [("x", "z"), (("z", "y"), None), (("x", "z"), "y")],
    ],
    ids=str,
)
def test_rounding_leaves_xla_its_choices_where_shardings_conflict(specs):
    def compile_at(precision):
        def loss(x, up, down):
            return jnp.square(jnp.tanh(x @ up) @ down).sum()

        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("x", "y", "z"))
        shapes = (64, 16), (16, 32), (32, 32)
        given = [shard(normal(*s), mesh, *spec) for s, spec in zip(shapes, specs, strict=True)]
        step = jax.jit(lambda x, up, down: (jax.grad(loss, (1, 2))(x, up, down), x @ up))
        with jax.default_matmul_precision(precision):
            return step.lower(*given).compile()

    ours, unrounded = compile_at("default"), compile_at("highest")
    assert ours.output_shardings == unrounded.output_shardings
    assert collectives_in(ours) == collectives_in(unrounded)


def test_each_call_of_a_function_that_rounds_keeps_its_own_sharding():
    mesh, product = mesh_on(), jax.jit(lambda a: (a + 1) @ B)
    partly_manual = jax.shard_map(product, mesh=mesh, axis_names={"x"}, in_specs=P(), out_specs=P())
    three_calls = jax.jit(lambda a, b: (product(a), product(b), partly_manual(b)))
    results = three_calls(shard(A, mesh, "x"), shard(A, mesh, "y"))
    assert [each.sharding.spec for each in results[:2]] == [P("x"), P("y")]
    for result in results:
        assert_close(result, one_pass(np.matmul, A + 1, B))


def test_rounding_leaves_the_users_sharding_groups_alone():
    @jax.jit
    def step(a, other):
        a, _ = pocketpod.shard_alike(a, other)
        return a @ B, *pocketpod.shard_alike(jnp.ones((4, 4)), jnp.zeros((4, 4)))

    product, *_ = step(A, shard(A, mesh_on(), "y"))
    assert product.sharding.spec == P("y")
    assert_close(product, one_pass(np.matmul, A, B))


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, DEFAULT), (np.float32, HIGH)])
def test_a_dry_run_computes_a_product_whose_operands_are_just_within_the_limit(dtype, precision):
    x = np.ones((64, 1024), dtype)
    with in_mode("dry", dry_limit=x.nbytes, dry_reads="error"):
        assert jax.jit(lambda x: jnp.dot(x, x.T, precision=precision).max())(x) == 1024


@pytest.mark.parametrize(
    ("dtype", "filler"),
    [
        (np.float32, np.nan),
        (BFLOAT16, np.nan),
        (ml_dtypes.float8_e4m3fnuz, np.nan),
        (ml_dtypes.float4_e2m1fn, 6),
        (np.complex64, complex(np.nan, np.nan)),
        (np.int32, 0x5A5A5A5A),
        (np.uint8, 0x5A),
        (ml_dtypes.int4, 5),
        (bool, True),
    ],
)
def test_an_empty_array_holds_a_value_that_stands_out(dtype, filler):
    empty = lax.empty((2, 4), dtype)
    assert empty.dtype == dtype
    np.testing.assert_array_equal(exact(empty), np.full((2, 4), filler))


def test_empty_keys_hold_the_pattern_of_integers():
    keys = jax.jit(lambda: lax.empty((3,), jax.random.key(0).dtype))()
    np.testing.assert_array_equal(jax.random.key_data(keys), np.full((3, 2), 0x5A5A5A5A))


def fill_two_of_three_rows(x):
    def write(i, rows):
        return lax.dynamic_update_index_in_dim(rows, x + i, i, 0)

    return lax.fori_loop(0, 2, write, lax.empty((3, *x.shape), x.dtype))


@pytest.mark.usefixtures("mode")
def test_only_what_is_never_written_is_nan():
    mesh, expected = mesh_on(), np.stack([A, A + 1, A * np.nan])
    rows = jax.jit(fill_two_of_three_rows)(shard(A, mesh, "x", "y"))
    assert rows.sharding.shard_shape(rows.shape) == (3, 8, 2)
    np.testing.assert_array_equal(rows, expected)
    mapped = each_device(lambda x: fill_two_of_three_rows(x).swapaxes(0, 1), mesh)
    np.testing.assert_array_equal(mapped(A), expected.swapaxes(0, 1))


def test_an_empty_array_takes_its_shard_of_memory_and_no_traffic():
    def analysis_of(make):
        sharding = jax.NamedSharding(mesh_on(), P(("x", "y")))
        made = jax.jit(lambda: make((1024, 1024), np.float32), out_shardings=sharding)
        return pocketpod.analyze(made.lower())

    empty, zeros = analysis_of(lax.empty), analysis_of(jnp.zeros)
    assert empty.memory.total_bytes == zeros.memory.total_bytes == 128 * 1024 * 4
    assert (empty.hbm_traffic_bytes, zeros.hbm_traffic_bytes) == (0, 128 * 1024 * 4)


def test_a_dry_run_leaves_a_large_empty_array_uncomputed():
    with in_mode("dry", dry_limit=2**20, dry_reads="error"):
        largest = jax.jit(lambda: lax.empty((1024, 1024), np.int32).max())()
        with pytest.raises(jax.errors.JaxRuntimeError, match="was not computed"):
            int(largest)


def best(x, k):
    return -np.sort(-x)[..., :k]


def best_of_each_bin(x, window, lanes=128):
    """Returns the index of the largest element in each lane of each window of tiles."""
    places = np.arange(x.shape[-1])
    bins = places // (window * lanes) * lanes + places % lanes
    members = (places[bins == each] for each in np.unique(bins))
    return np.stack([each[x[..., each].argmax(-1)] for each in members], -1)


@pytest.mark.parametrize(
    ("shape", "options", "window", "lanes"),
    [
        # At a recall of 0.95, the top 10 need 9 / -ln(0.95) = 175 bins or more.
        ((4, 3000), {}, 16, 128),
        ((4, 3000), {"recall_target": 0.99}, 2, 128),
        ((4, 3000), {"recall_target": 1.0}, 1, 128),
        ((4, 1024), {"reduction_input_size_override": 8192}, 8, 128),
        ((4, 128), {}, 1, 128),
        ((8192,), {}, 8, 1024),
    ],
)
def test_top_k_keeps_the_best_of_each_bin(shape, options, window, lanes):
    x = normal(*shape)
    expected = best_of_each_bin(x, window, lanes)
    candidates = np.take_along_axis(x, expected, -1)
    values, indices = lax.approx_max_k(x, 10, aggregate_to_topk=False, **options)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, candidates)
    np.testing.assert_array_equal(lax.approx_min_k(-x, 10, **options)[0], -best(candidates, 10))


@pytest.mark.parametrize("target", [0.5, 0.8, 0.95])
def test_the_recall_meets_its_target_and_is_not_perfect(target):
    x = normal(64, 8192)
    values, _ = lax.approx_max_k(x, 100, recall_target=target)
    assert target <= np.mean(np.asarray(values) >= best(x, 100)[:, -1:]) < 1


def test_the_top_one_is_exact_and_padding_is_never_picked():
    x = np.stack([normal(1000), np.full(1000, -np.inf, np.float32)]).astype(BFLOAT16)
    assert lax.approx_max_k(x, 1)[1][0, 0] == exact(x[0]).argmax()
    assert lax.approx_max_k(x, 10)[1].min() >= 0


@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize("how", ["sharded", "vmap", "shard_map"])
def test_top_k_and_its_gradient_pick_the_same_however_they_are_mapped(how):
    def with_gradient(x):
        values, pull_back = jax.vjp(lambda x: lax.approx_max_k(x, 32, recall_target=0.8)[0], x)
        return values, *pull_back(values)

    x, mesh = normal(8, 2048), mesh_on()
    if how == "sharded":
        values, gradient = jax.jit(with_gradient)(shard(x, mesh, "x", "y"))
    elif how == "vmap":
        values, gradient = jax.jit(jax.vmap(with_gradient, 1, 1))(x[None])
    else:
        values, gradient = each_device(with_gradient, mesh)(x)
    expected = best(np.take_along_axis(x, best_of_each_bin(x, 8), -1), 32)
    assert (expected != best(x, 32)).any()
    np.testing.assert_array_equal(np.squeeze(values), expected)
    np.testing.assert_array_equal(np.squeeze(gradient), np.where(np.isin(x, expected), x, 0))


def test_top_k_of_sharded_rows_needs_no_collective_and_little_memory():
    rows = jax.NamedSharding(mesh_on(), P(("x", "y")))
    x = jax.ShapeDtypeStruct((1024, 65536), np.float32, sharding=rows)
    analysis = pocketpod.analyze(jax.jit(lambda x: lax.approx_max_k(x, 10)).lower(x))
    assert not analysis.collectives
    assert analysis.memory.temp_bytes < analysis.memory.argument_bytes / 16


def test_a_recall_that_leaves_fewer_candidates_than_k_is_refused():
    message = r"top-k at .*numbers_test.py:\d+ keeps 256 candidates .* Raise recall_target"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda x: lax.approx_max_k(x, 500, recall_target=0.1))(normal(2, 8192))
