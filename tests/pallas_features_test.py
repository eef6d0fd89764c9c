"""What a TensorCore runs beyond plain blocks, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests import support
from tests.kernels import DMA, IN_HBM, IN_SMEM, REGULAR, TILE, copy, cores, fault_of, like, rows
from tests.support import attached, matrix

X = matrix(32, 128)


def apply(function, result, *arrays):
    """Runs a function of whole arrays as a kernel."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return np.asarray(pl.pallas_call(kernel, like(result))(*arrays))


@pytest.mark.parametrize("style", ["new_ref", "run_state"])
def test_a_kernel_writes_to_references_that_it_closes_over(style):
    def store(source, cache):
        kernel = lambda done: pltpu.async_copy(source, cache.at[2], done).wait()  # noqa: E731
        pl.pallas_call(kernel, [], scratch_shapes=[DMA])()

    def program(row, cache):
        if style == "run_state":
            return pl.run_state(lambda refs: store(*refs))((row, cache))[1]
        store(jax.new_ref(row), ref := jax.new_ref(cache))
        return ref[...]

    result = jax.jit(program)(X, np.ones((4, 32, 128), np.float32))
    np.testing.assert_array_equal(result, [X * 0 + 1, X * 0 + 1, X, X * 0 + 1])


def test_blocks_at_the_edge_and_unwritten_memory_hold_nan():
    x, block = matrix(20, 200), rows(lambda i, j: (i, j))
    options = {"grid": (3, 2), "in_specs": [block], "out_specs": block}
    padded = pl.pallas_call(copy, jax.ShapeDtypeStruct((24, 256), x.dtype), **options)(x)
    np.testing.assert_array_equal(padded, np.pad(x, [(0, 4), (0, 56)], constant_values=np.nan))
    np.testing.assert_array_equal(pl.pallas_call(copy, like(x), **options)(padded), x)
    assert np.isnan(pl.pallas_call(lambda x, out: None, like(x), **options)(x)).all()


def test_element_blocks_overlap_and_reach_into_their_padding():
    def add_halves(x_ref, out_ref):
        out_ref[...] = x_ref[:8] + x_ref[8:]

    window = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    call = pl.pallas_call(
        add_halves, like(X), grid=(4,), in_specs=[window], out_specs=rows(lambda i: (i, 0))
    )
    np.testing.assert_array_equal(call(X), X + np.concatenate([X[:8] * np.nan, X[:-8]]))


@pytest.mark.parametrize("x64", [False, True])
def test_a_dynamic_named_grid_under_vmap(x64):
    def kernel(x_ref, out_ref):
        place = 10 * lax.axis_index("row") + pl.num_programs(1)
        out_ref[...] = x_ref[...] + place.astype(np.float32)

    def call(x, steps):
        block = rows(lambda i, j: (i, np.int32(0)))
        grid = ("row", 4), ("repeat", steps)
        return pl.pallas_call(kernel, like(x), grid=grid, in_specs=[block], out_specs=block)(x)

    with jax.enable_x64(x64), support.attached("v5e-8", pose_as_tpu=not x64):
        result = jax.jit(jax.vmap(call, (0, None)))(np.stack([X, -X]), np.int32(3))
    offsets = np.float32(np.arange(32) // 8 * 10 + 3)[:, None]
    np.testing.assert_array_equal(result, [X + offsets, -X + offsets])


@pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline without")
@pytest.mark.parametrize("is_primitive", [False, True])
def test_a_pipeline_with_blocks_whose_sizes_are_known_only_at_run_time(is_primitive):
    def kernel(bounds, x_hbm, out_hbm):
        def part(i):
            return pl.ds(bounds[i], bounds[i + 1] - bounds[i]), 0, 0

        def scale(x_ref, out_ref):
            out_ref[...] = x_ref[...] * (pl.program_id(0) + 1).astype(np.float32)

        block = pl.BlockSpec((pl.BoundedSlice(4), 8, 128), part)
        pltpu.emit_pipeline(scale, grid=(4,), in_specs=[block], out_specs=[block])(x_hbm, out_hbm)

    x = matrix(64, 128).reshape(8, 8, 128)
    jax.config.update("jax_use_emit_pipeline_primitive", is_primitive)
    try:
        call = pl.pallas_call(
            kernel,
            like(x),
            in_specs=[
                IN_SMEM,
                IN_HBM,
            ],
            out_specs=IN_HBM,
        )
        result = call(np.int32([0, 1, 5, 5, 8]), x)
    finally:
        jax.config.update("jax_use_emit_pipeline_primitive", False)
    np.testing.assert_array_equal(result, x * np.float32([1, 2, 2, 2, 2, 4, 4, 4])[:, None, None])


@pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline without")
def test_a_pipelines_last_dma_may_reach_into_the_padding_of_a_tile():
    x, block = matrix(21, 200), rows(lambda i, j: (i, j), 16)

    def kernel(*refs):
        pltpu.emit_pipeline(copy, grid=(2, 2), in_specs=[block], out_specs=[block])(*refs)

    result = pl.pallas_call(kernel, like(x), in_specs=[IN_HBM], out_specs=IN_HBM)(x)
    np.testing.assert_array_equal(result, x)


def test_a_dma_and_its_semaphore_pass_from_one_kernel_to_the_next():
    def program(x, waits):
        semaphore = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)

        def start(x, out, done):
            pltpu.async_copy(x, out, done)

        def finish(x, y, done, out):
            for _ in range(waits):
                pltpu.make_async_copy(x, y, done).wait()

        y, done = pl.pallas_call(
            start, (like(x), DMA(())), in_specs=[IN_HBM], out_specs=(IN_HBM, semaphore)
        )(x)
        specs = {"in_specs": [IN_HBM, IN_HBM, semaphore], "out_specs": IN_HBM}
        return pl.pallas_call(finish, like(x), **specs, input_output_aliases={1: 0})(x, y, done)

    np.testing.assert_array_equal(jax.jit(program, static_argnums=1)(X, 1), X)
    assert "deadlock" in fault_of(functools.partial(program, waits=2), X)


def test_two_cores_swap_their_halves_through_each_others_memory():
    def body(x_hbm, out_hbm, own, other, sent, received, ready):
        core = lax.axis_index("core")
        half, peer = pl.ds(8 * core, 8), {"core": 1 - core}
        pltpu.sync_copy(x_hbm.at[half], own)
        pl.semaphore_signal(ready, device_id=peer)
        pl.semaphore_wait(ready)
        pltpu.async_remote_copy(own, other, sent, received, peer).wait()
        pltpu.sync_copy(other, out_hbm.at[half])

    def swap(x):
        scratch = TILE, TILE, DMA, DMA, REGULAR
        kernel = lambda *refs: pl.run_scoped(functools.partial(body, *refs), *scratch)  # noqa: E731
        return pl.kernel(kernel, like(x), mesh=cores(2))(x)

    with attached("v5p-8"):
        mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
        result = support.each_device(swap, mesh)(x := matrix(64, 128))
        np.testing.assert_array_equal(result, x.reshape(4, 2, -1)[:, ::-1].reshape(x.shape))


def test_the_cores_of_a_megacore_chip_share_out_a_parallel_axis_and_signal_each_other():
    def kernel(out_ref, done):
        core = pl.program_id(0)
        pl.semaphore_signal(done, 5 + core, core_index=1 - core)
        pl.semaphore_wait(done, 6 - core)
        out_ref[...] = jnp.full((8, 128), core, np.int32)

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((16, 128), np.int32),
        grid=(2,),
        out_specs=rows(lambda i: (i, 0)),
        scratch_shapes=[REGULAR],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    assert "It addresses core 1" in fault_of(call)
    with attached("v4-8"):
        np.testing.assert_array_equal(call()[:, 0], np.arange(16) // 8)


def as_rows_of(dtype, x):
    """A TPU's bitcast in NumPy, where adjacent rows of a narrow type share a word."""
    old, new = x.dtype.itemsize, np.dtype(dtype).itemsize
    words = x.reshape(-1, 4 // old, 128).swapaxes(1, 2).copy().view(dtype)
    return words.swapaxes(1, 2).reshape(len(x) * old // new, 128)


INTEGERS = st.sampled_from([np.int8, np.int16, np.int32])


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(INTEGERS, INTEGERS, st.integers(0, 3), st.integers(0, 4), st.integers(1, 2))
def test_a_chain_of_transforms_is_read_and_written_as_in_numpy(old, new, page, start, step):
    x = np.random.default_rng(0).integers(-100, 100, (4, 2, 32, 128)).astype(old)
    part = slice(start, start + 4 * step, step)

    def kernel(page_ref, x_ref, read_ref, written_ref):
        def view(ref):
            return ref.at[page_ref[0]].reshape(64, 128).bitcast(new)

        written_ref[...] = x_ref[...]
        read_ref[...] = view(x_ref)[part]
        view(written_ref)[part] = jnp.full((4, 128), 7, new)

    seen = as_rows_of(new, x[page].reshape(64, 128)).copy()
    call = pl.pallas_call(kernel, (like(seen[part]), like(x)), in_specs=[IN_SMEM, pl.BlockSpec()])
    read, written = call(np.int32([page]), x)
    np.testing.assert_array_equal(read, seen[part])
    seen[part] = 7
    x[page] = as_rows_of(old, seen).reshape(2, 32, 128)
    np.testing.assert_array_equal(written, x)


def test_four_bit_integers_are_packed_as_on_a_tpu():
    x = np.random.default_rng(0).integers(0, 16, (64, 127 + 1))

    def kernel(x_ref, words_ref, odd_ref):
        words_ref[...] = x_ref.bitcast(np.uint32)[...]
        odd_ref[...] = x_ref[1:4, 3:6]

    results = jax.ShapeDtypeStruct((8, 128), np.uint32), jax.ShapeDtypeStruct((3, 3), jnp.uint4)
    words, odd = pl.pallas_call(kernel, results)(x.astype(jnp.uint4))
    np.testing.assert_array_equal(words, sum(x[i::8] << 4 * i for i in range(8)))
    np.testing.assert_array_equal(np.asarray(odd, int), x[1:4, 3:6])


def test_a_masked_store_and_a_swap():
    def kernel(x_ref, out_ref, old_ref):
        out_ref[...] = jnp.ones(X.shape)
        pltpu.store(out_ref, x_ref[...], mask=x_ref[...] > 0)
        old_ref[...] = jax.ref.swap(out_ref, ..., -out_ref[...])

    out, old = pl.pallas_call(kernel, (like(X), like(X)))(X)
    np.testing.assert_array_equal([-out, old], [np.where(X > 0, X, 1)] * 2)


def test_without_posing_a_kernel_may_gather_and_scan():
    def kernel(x_ref, order_ref, out_ref):
        def add(total, i):
            out_ref[i] = total + x_ref[order_ref[...]][i]
            return out_ref[i], i

        lax.scan(add, jnp.zeros(128), jnp.arange(32), reverse=True)

    order = np.random.default_rng(0).permutation(32).astype(np.int32)
    with support.attached("v5e-8", pose_as_tpu=False):
        result = pl.pallas_call(kernel, like(X))(X, order)
    np.testing.assert_array_equal(result, X[order][::-1].cumsum(0)[::-1])


def test_the_hardwares_random_bits_are_repeatable_and_well_spread():
    def kernel(seed, out_ref):
        pltpu.prng_seed(seed[0], pl.program_id(0))
        for half in range(2):
            out_ref[pl.ds(64 * half, 64)] = pltpu.prng_random_bits((64, 128))

    result = jax.ShapeDtypeStruct((512, 128), np.int32)
    draw = pl.pallas_call(
        kernel, result, grid=(4,), in_specs=[IN_SMEM], out_specs=rows(lambda i: (i, 0), 128)
    )
    first, again, other = (np.asarray(draw(np.int32([seed]))) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) > 2 * first.size - 20
    for bits in (first, first ^ other, first ^ np.roll(first, 1)):
        ones = np.unpackbits(bits.view(np.uint8)).reshape(-1, 32).mean(0)
        assert abs(ones - 0.5).max() < 0.01


def test_keys_of_the_hardware_and_of_threefry_work_in_a_kernel():
    def kernel(key_ref, out_ref):
        key = jax.random.fold_in(key_ref[...], pl.program_id(0))
        out_ref[...] = jax.random.uniform(key, out_ref.shape)

    def draw(key, space):
        specs = {
            "in_specs": [pl.BlockSpec(memory_space=space)],
            "out_specs": rows(lambda i: (i, 0), 16),
        }
        return np.asarray(pl.pallas_call(kernel, like(X), grid=(2,), **specs)(key))

    key = jax.random.key(3)
    uniform = draw(pltpu.to_pallas_key(key), pltpu.SMEM)
    assert abs(uniform.mean() - 0.5) < 0.02
    assert (uniform[:16] != uniform[16:]).mean() > 0.99

    def plain(key_ref, out_ref):
        out_ref[...] = jax.random.uniform(key_ref[0], out_ref.shape)

    np.testing.assert_array_equal(
        pl.pallas_call(plain, like(X))(key[None]), jax.random.uniform(key, X.shape)
    )


def test_packing_and_unpacking():
    high, low = (np.asarray(each.astype(jnp.bfloat16)) for each in (X, -2 * X))
    words = high.view(np.uint16).astype(np.uint32) << 16 | low.view(np.uint16)
    pack = functools.partial(pltpu.pack_elementwise, packed_dtype=jnp.bfloat16)
    np.testing.assert_array_equal(apply(lambda a, b: pack([a, b]), words, -2 * X, X), words)
    for index, expected in enumerate(words.view(np.int8).reshape(32, 128, 4).transpose(2, 0, 1)):
        unpack = functools.partial(
            pltpu.unpack_elementwise, index=index, packed_dtype=np.int8, unpacked_dtype=np.int32
        )
        np.testing.assert_array_equal(apply(unpack, words.view(np.int32), words), expected)


@pytest.mark.parametrize(
    ("dtype", "value", "neighbours"),
    [
        (jnp.bfloat16, -(1 + 2**-9), [-(1 + 2**-7), -1]),
        (jnp.float8_e4m3fn, 1.25 * 2**-9, [2**-9, 2**-8]),
    ],
)
def test_stochastic_rounding_is_right_on_average(dtype, value, neighbours):
    x = np.full((256, 128), value, np.float32)
    bits = np.random.default_rng(0).integers(0, 2**32, x.shape, np.uint32)
    rounding = functools.partial(pltpu.stochastic_round, target_dtype=dtype)
    rounded = apply(rounding, x.astype(dtype), x, bits).astype(float)
    assert np.unique(rounded).tolist() == neighbours
    assert abs(rounded.mean() - value) < 0.01 * np.ptp(neighbours)


def test_a_matrix_unit_that_is_driven_by_hand_accumulates():
    x, y = np.random.default_rng(0).integers(-4, 5, (2, 256, 256)).astype(jnp.bfloat16)

    def multiply(x_ref, y_ref, out_ref):
        pltpu.matmul_push_rhs(y_ref[...], staging_register=1, mxu_index=0, transpose=True)
        is_by_reference = hasattr(pltpu, "ACC")

        def run(total):
            unit = {} if is_by_reference else {"mxu_index": 0}
            pltpu.matmul_acc_lhs(total, x_ref[...], load_staged_rhs=1, **unit)
            pltpu.matmul_acc_lhs(total, x_ref[...], **unit)
            like_out = {} if is_by_reference else {"shape": x.shape, "dtype": np.float32}
            out_ref[...] = pltpu.matmul_pop(total, **like_out, **unit)

        pl.run_scoped(run, pltpu.ACC(0)(x.shape, np.float32)) if is_by_reference else run(0)

    with attached("tpu7x-8"):
        result = pl.pallas_call(multiply, jax.ShapeDtypeStruct(x.shape, np.float32))(x, y)
        np.testing.assert_array_equal(result, 2 * np.float32(x) @ np.float32(y).T)


def test_memory_spaces_in_types():
    def program(x):
        kernel = functools.partial(
            pl.pallas_call, pltpu.sync_copy, in_specs=[IN_HBM], out_specs=IN_HBM
        )
        x = pltpu.with_memory_space_constraint(x, pltpu.HBM)
        return kernel(pltpu.HBM(X.shape, X.dtype))(kernel(pltpu.VMEM(X.shape, X.dtype))(x)) + 1

    np.testing.assert_array_equal(jax.jit(program)(X), X + 1)


def test_prints_come_in_the_kernels_order(capfd):
    def kernel(x_ref, out_ref):
        pl.debug_print("step {}", pl.program_id(0))
        pl.when(pl.program_id(0) == 1)(lambda: pl.debug_print("value", x_ref[2]))
        pl.debug_print("done")

    pl.pallas_call(kernel, like(X), grid=(2,), in_specs=[IN_SMEM])(
        np.int32([5, 6, 7])
    ).block_until_ready()
    assert capfd.readouterr().out.splitlines() == ["step 0", "done", "step 1", "value 7", "done"]


@pytest.mark.parametrize("choice", [0, 1])
def test_a_dma_reads_the_reference_that_is_selected_at_run_time(choice):
    def kernel(index, first, second, out_ref):
        pltpu.sync_copy(pl.select_ref(index[0], first, second).at[8:16], out_ref)

    call = pl.pallas_call(kernel, like(X[:8]), in_specs=[IN_SMEM, IN_HBM, IN_HBM])
    np.testing.assert_array_equal(call(np.int32([choice]), X, -X), [X, -X][choice][8:16])


def test_a_kernel_on_a_mesh_of_cores_closes_over_a_scalar():
    def program(x, tile):
        def body(x_hbm, out_hbm):
            pltpu.sync_copy(x_hbm.at[pl.ds(8 * tile, 8)], out_hbm)

        return pl.kernel(body, like(X[:8]), mesh=cores(1))(x)

    np.testing.assert_array_equal(jax.jit(program)(X, 2), X[16:24])


@pytest.mark.skipif(not hasattr(pltpu, "matmul_lhs_fifo"), reason="This JAX lacks the primitive.")
def test_a_matrix_units_results_leave_its_fifo_in_order():
    x, y = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype(jnp.bfloat16)

    def multiply(x_ref, y_ref, out_ref):
        pltpu.matmul_push_rhs(y_ref[...], 0, 0)
        pltpu.matmul_lhs_fifo(x_ref[:64], 0, load_staged_rhs=0)
        pltpu.matmul_lhs_fifo(x_ref[64:], 0)
        out_ref[:32] = pltpu.matmul_pop_fifo((32, 128), np.float32, 0)
        out_ref[32:] = pltpu.matmul_pop_fifo((96, 128), np.float32, 0)

    expected = np.float32(x) @ np.float32(y)
    np.testing.assert_array_equal(pl.pallas_call(multiply, like(expected))(x, y), expected)


@pytest.mark.skipif(not hasattr(pltpu, "conv"), reason="This JAX lacks the primitive.")
def test_a_reversed_convolution_is_added_to_its_accumulator():
    random = np.random.default_rng(0)
    x, weights = (np.float32(random.integers(-4, 5, s)) for s in ((1, 16, 128), (3, 128, 128)))
    options = {"dimension_numbers": ("NHC", "HIO", "NHC"), "padding": "SAME"}
    result = apply(
        lambda x, w: pltpu.conv(x, w, x, window_reversal=(True,), **options), x, x, weights
    )
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    np.testing.assert_array_equal(
        result, x + sum(padded[:, i : i + 16] @ weights[2 - i] for i in range(3))
    )


@pytest.mark.skipif(not hasattr(pl, "RefUnion"), reason="This JAX lacks unions.")
def test_the_members_of_a_union_take_turns_in_vmem():
    def kernel(x_ref, out_ref):
        def use(union):
            for i, member in enumerate(union):
                member[:16] = x_ref[pl.ds(16 * i, 16)]
                out_ref[pl.ds(16 * i, 16)] = member[:16]

        ten_mebibytes = pltpu.VMEM((20480, 128), np.float32)
        pl.run_scoped(use, pl.RefUnion(ten_mebibytes, ten_mebibytes))

    np.testing.assert_array_equal(pl.pallas_call(kernel, like(X))(X), X)
