"""Mistakes that show only while a kernel runs on one device, and right kernels that look alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests import support
from tests.kernels import DMA, IN_HBM, IN_SMEM, REGULAR, TILE, copy, fault_of, like, line_with, rows
from tests.support import each_device, matrix, mesh_on

X = matrix(32, 128)


def sum_along_first_axis(x, aliases=(), **options):
    def accumulate(x_ref, *refs):
        refs[-1][...] = jnp.where(pl.program_id(0) == 0, 0, refs[-1][...]) + x_ref[...]

    totals = [jnp.zeros((16, 128))] * len(aliases)
    out = rows(lambda r, i: (i, 0), **options)
    return pl.pallas_call(
        accumulate,
        jax.ShapeDtypeStruct((16, 128), np.float32),
        grid=(2, 2),
        in_specs=[rows(lambda r, i: (2 * r + i, 0))] + [out] * len(aliases),
        out_specs=out,
        input_output_aliases=dict(aliases),
    )(x, *totals)


def test_an_output_block_that_is_left_and_visited_again():
    message = fault_of(sum_along_first_axis, X)
    assert f"'accumulate' at {line_with('pl.pallas_call', sum_along_first_axis)}" in message
    place = f"at {line_with('out = rows', sum_along_first_axis)} in grid step (1, 0)"
    assert (
        f"revisits block (0, 0) of refs[0] {place}, which it visited in grid step (0, 0)" in message
    )


def test_an_aliased_output_block_is_not_read_back_either():
    assert "revisited output block" in fault_of(lambda x: sum_along_first_axis(x, [(1, 0)]), X)


def test_a_revisit_is_right_if_the_pipeline_or_the_input_reads_the_block_back():
    mode = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    np.testing.assert_array_equal(sum_along_first_axis(X, pipeline_mode=mode), X[:16] + X[16:])

    def increment(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    block = rows(lambda r, i: (i, 0))
    twice = pl.pallas_call(
        increment,
        like(X),
        grid=(2, 4),
        in_specs=[block],
        out_specs=block,
        input_output_aliases={0: 0},
    )
    np.testing.assert_array_equal(twice(X), X + 1 + 1)


def test_a_new_output_block_has_the_aliased_inputs_values_only_without_posing():
    def increment(x_ref, out_ref):
        out_ref[...] += 1

    blocks = {"in_specs": [rows(lambda i: (i, 0))], "out_specs": rows(lambda i: (i, 0))}
    call = pl.pallas_call(increment, like(X), grid=(4,), input_output_aliases={0: 0}, **blocks)
    assert np.isnan(call(X)).all()
    with support.attached("v5e-8", pose_as_tpu=False):
        np.testing.assert_array_equal(call(X), X + 1)


def test_without_posing_only_a_deadlock_is_a_fault():
    with support.attached("v5e-8", pose_as_tpu=False):
        np.testing.assert_array_equal(sum_along_first_axis(X), X[:16] + X[16:])
        np.testing.assert_array_equal(with_dma(never_awaits)(X)[:8], X[:8])
        assert "deadlock" in fault_of(with_dma(awaits_twice), X)


def gather_blocks(order, x, **options):
    specs = {
        "in_specs": [rows(lambda i, order: (order[i], 0))],
        "out_specs": rows(lambda i, _: (i, 0)),
    }
    return pl.pallas_call(
        lambda _, x_ref, out_ref: copy(x_ref, out_ref),
        like(x),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, grid=(4,), **specs),
        compiler_params=pltpu.CompilerParams(**options),
    )(order, x)


@pytest.mark.parametrize("index", [4, -1, 2**31 - 1])
def test_a_block_index_out_of_bounds(index):
    order = np.int32([3, 0, index, 1])
    message = fault_of(gather_blocks, order, X)
    assert f"block index ({index}, 0) of x_ref is out of bounds at {__file__}" in message
    assert "in grid step (2)" in message


def test_without_bounds_checks_such_a_block_is_garbage():
    result = gather_blocks(np.int32([3, 0, 4, 1]), X, disable_bounds_checks=True)
    np.testing.assert_array_equal(result, np.concatenate([X[24:], X[:8], X[:8] * np.nan, X[8:16]]))


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_a_fault_on_one_device_fails_the_program_and_spares_the_next_call(mode):
    def step(order, x):
        return lax.psum(gather_blocks(order, x), ("x", "y"))

    x, orders = np.tile(X, (8, 1)), np.tile(np.arange(4, dtype=np.int32), 8)
    with support.in_mode(mode):
        mapped = each_device(step, mesh_on())
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"block index \(9, 0\)"):
            mapped(np.where(np.arange(32) == 21, 9, orders), x).block_until_ready()
        np.testing.assert_allclose(mapped(orders, x), 8 * x, rtol=1e-6)


def test_a_kernel_that_is_never_reached_or_needed_has_no_fault():
    def program(x, runs):
        sum_along_first_axis(x)
        return lax.cond(runs, sum_along_first_axis, lambda x: x[:16], x)

    np.testing.assert_array_equal(jax.jit(program)(X, False), X[:16])


def with_dma(body, **options):
    """The body gets two arrays in HBM, two tiles of scratch in one buffer, and two semaphores."""
    return pl.pallas_call(
        body,
        like(X),
        grid=(2,),
        in_specs=[IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.VMEM((2, 8, 128), np.float32), DMA((2,))],
        compiler_params=pltpu.CompilerParams(**options),
    )


def reads_early(x, out, tiles, sems):
    dma = pltpu.async_copy(x.at[:8], tiles.at[0], sems.at[0])
    tiles[1] = tiles[0]  # Here.
    dma.wait()


def reads_early_through_a_bitcast(x, out, tiles, sems):
    dma = pltpu.async_copy(x.at[:8], tiles.at[1], sems.at[0])
    halves = tiles.reshape(16, 128).bitcast(jnp.bfloat16)
    halves[:2] = halves[16:18]  # Here.
    dma.wait()


def forwards_early(x, out, tiles, sems):
    dma = pltpu.async_copy(x.at[:8], tiles.at[0], sems.at[0])
    pltpu.async_copy(tiles.at[0], out.at[:8], sems.at[1]).wait()  # Here.
    dma.wait()


def awaits_the_other(x, out, tiles, sems):
    first, second = (pltpu.async_copy(x.at[:8], tiles.at[i], sems.at[i]) for i in range(2))
    first.wait()
    tiles[0] = tiles[1]  # Here.
    second.wait()


def overwrites_the_source(x, out, tiles, sems):
    dma = pltpu.async_copy(tiles.at[0], out.at[:8], sems.at[0])
    tiles[0] = jnp.zeros((8, 128))  # Here.
    dma.wait()


def writes_the_destination(x, out, tiles, sems):
    dma = pltpu.async_copy(x.at[:8], tiles.at[0], sems.at[0])
    tiles[0, :1] = jnp.zeros((1, 128))  # Here.
    dma.wait()


def never_awaits(x, out, tiles, sems):
    pltpu.async_copy(x.at[:8], out.at[:8], sems.at[1])  # Here.


def awaits_twice(x, out, tiles, sems):
    dma = pltpu.async_copy(x.at[:8], tiles.at[0], sems.at[1])
    dma.wait()
    dma.wait()  # Here.


def reads_out_of_bounds(x, out, tiles, sems):
    part = x.at[pl.ds(28 + 8 * pl.program_id(0), 8)]
    pltpu.async_copy(part, tiles.at[0], sems.at[0]).wait()  # Here.


def writes_out_of_bounds(x, out, tiles, sems):
    pltpu.async_copy(x.at[:8], tiles.at[pl.program_id(0) - 1], sems.at[0]).wait()  # Here.


def stores_out_of_bounds(x, out, tiles, sems):
    tiles[pl.program_id(0) + 2] = jnp.zeros((8, 128))  # Here.


def lacks_the_semaphore(x, out, tiles, sems):
    pltpu.async_copy(x.at[:8], tiles.at[0], sems.at[pl.program_id(0) + 2]).wait()  # Here.


def mismatches_sizes(x, out, tiles, sems):
    size = 8 + pl.program_id(0)
    pltpu.async_copy(x.at[pl.ds(0, size)], out.at[pl.ds(0, 2 * size)], sems.at[0]).wait()  # Here.


@pytest.mark.parametrize(
    ("body", "before", "after"),
    [
        (reads_early, "It reads tiles", "before the wait for the DMA from x to tiles"),
        (reads_early_through_a_bitcast, "It reads tiles", "before the wait"),
        (forwards_early, "It reads tiles", "before the wait for the DMA from x to tiles"),
        (awaits_the_other, "It reads tiles", "before the wait"),
        (overwrites_the_source, "It overwrites tiles", "before the wait for the DMA from tiles"),
        (writes_the_destination, "It writes tiles", "before the wait"),
        (never_awaits, "DMA from x to out", "never awaited. The semaphore sems[1] ends at 8192"),
        (awaits_twice, "It waits", "for the semaphore sems[1] to reach 4096, which is at 0"),
        (reads_out_of_bounds, "A DMA from x", "[28:36, 0:128] of the shape (32, 128)"),
        (writes_out_of_bounds, "A DMA to tiles", "[-1:0, 0:8, 0:128] of the shape (2, 8, 128)"),
        (stores_out_of_bounds, "A store to tiles", "is out of bounds"),
        (lacks_the_semaphore, "The semaphore sems", "is out of bounds"),
        (mismatches_sizes, "DMA from x to out", "source of 4096 bytes and a destination of 8192"),
    ],
)
def test_a_mistake_with_a_dma_is_named_with_its_line_and_step(body, before, after):
    message = fault_of(with_dma(body), X)
    assert f"kernel '{body.__name__}'" in message
    assert f"{before} at {line_with('# Here.', body)} in grid step (0)" in message
    assert after in message


def test_a_kernel_may_switch_checks_off():
    unchecked = with_dma(never_awaits, disable_semaphore_checks=True)
    np.testing.assert_array_equal(unchecked(X)[:8], X[:8])

    def overruns(x, out, tiles, sems):
        part = pl.ds(28 + 8 * pl.program_id(0), 8)
        pltpu.async_copy(x.at[part], out.at[part], sems.at[0]).wait()

    result = with_dma(overruns, disable_bounds_checks=True)(X)
    np.testing.assert_array_equal(result, np.where(np.arange(32)[:, None] < 28, np.nan, X))


def test_one_slot_may_be_used_while_the_other_is_filled_and_one_wait_may_end_many_dmas():
    def reverse(x, out_ref, tiles, sems):
        def fetch(step):
            for row in range(8):
                source = x.at[pl.ds(31 - 8 * step - row, 1)]
                pltpu.async_copy(source, tiles.at[step % 2, pl.ds(row, 1)], sems.at[step % 2])

        step = pl.program_id(0)
        pl.when(step == 0)(lambda: fetch(0))
        pl.when(step < 3)(lambda: fetch(step + 1))
        pltpu.make_async_copy(x.at[:8], tiles.at[step % 2], sems.at[step % 2]).wait()
        out_ref[...] = tiles[step % 2]

    scratch = [pltpu.VMEM((2, 8, 128), np.float32), DMA((2,))]
    specs = {"in_specs": [IN_HBM], "out_specs": rows(lambda i: (i, 0)), "scratch_shapes": scratch}
    np.testing.assert_array_equal(pl.pallas_call(reverse, like(X), grid=(4,), **specs)(X), X[::-1])


def with_semaphore(body, **options):
    return pl.pallas_call(
        body, like(X), scratch_shapes=[REGULAR], compiler_params=pltpu.CompilerParams(**options)
    )


def test_a_semaphore_that_is_not_zero_at_the_end_of_the_kernel_or_of_its_scope():
    def signal(ready):
        pl.semaphore_signal(ready, 3)
        pl.semaphore_wait(ready, 1)

    for body in (lambda out, ready: signal(ready), lambda out, _: pl.run_scoped(signal, REGULAR)):
        message = fault_of(with_semaphore(body))
        assert "The semaphore ready ends at 2 and not at zero" in message
        assert f"last signalled at {line_with('semaphore_signal', signal)}" in message


def test_a_kernel_without_results_runs_if_it_has_side_effects():
    def stuck(ready):
        pl.semaphore_wait(ready, 1)

    def program(x):
        options = pltpu.CompilerParams(has_side_effects=True)
        pl.pallas_call(stuck, (), scratch_shapes=[REGULAR], compiler_params=options)()
        return x

    assert "deadlock" in fault_of(program, X)


def test_a_loop_that_polls_a_semaphore_in_vain_ends():
    def spin(out, ready):
        count = lax.while_loop(lambda count: count < 1, lambda _: pl.semaphore_read(ready), 0)
        out[...] = jnp.full(out.shape, count, np.float32)

    assert "keeps reading the semaphore ready" in fault_of(with_semaphore(spin))


def test_a_loop_ends_after_a_fault_although_its_loads_give_zeros():
    def kernel(limit, out, tile):
        tile[pl.ds(limit[0], 8)] = jnp.ones((8, 128))
        total = lax.while_loop(lambda i: i != 100, lambda i: i + limit[0], 0)
        out[...] = jnp.full(out.shape, total, np.float32)

    call = pl.pallas_call(kernel, like(X), in_specs=[IN_SMEM], scratch_shapes=[TILE])
    assert "A store to tile" in fault_of(call, np.int32([10]))


def test_a_debug_check_fails_only_where_such_checks_are_on():
    def call(limit):
        def kernel(limit, out):
            pl.debug_check(limit[0] < 5, "the limit is low")
            out[...] = jnp.ones(out.shape)

        return pl.pallas_call(kernel, like(X), in_specs=[IN_SMEM])(limit)

    assert call(np.int32([7])).all()
    with pl.enable_debug_checks():
        assert call(np.int32([4])).all()
        assert "'the limit is low' failed" in fault_of(call, np.int32([7]))
