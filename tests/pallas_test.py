"""Pallas kernels for a TPU, as one op of a program: run, analysed, saved and exported."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pocketpod
from pocketpod.tpu.kernels import grid
from tests import support
from tests.kernels import cores, like
from tests.support import attached, each_device, matrix, mesh_on, shard


def scale_and_add(x, y, **options):
    def kernel(x_ref, y_ref, out_ref, scratch_ref):
        scratch_ref[...] = x_ref[...] * 2
        out_ref[...] = scratch_ref[...] + y_ref[...]

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[0] // 8,),
        in_specs=[block, block],
        out_specs=block,
        scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="scale_and_add",
        **options,
    )(x, y)


def test_a_tpu_kernel_runs_without_being_asked_to_interpret():
    x = matrix(32, 128)
    mapped = jax.shard_map(
        scale_and_add, mesh=mesh_on(), in_specs=P("x"), out_specs=P("x"), check_vma=False
    )
    for result in (scale_and_add(x, x), jax.jit(mapped)(x, x)):
        np.testing.assert_allclose(result, 3 * x, rtol=1e-6)


def test_a_kernel_runs_in_a_shard_map_that_checks_what_varies():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2 + 1

    def body(x):
        return pl.pallas_call(kernel, like(x))(x)

    x = matrix(16, 128)
    mapped = jax.shard_map(body, mesh=mesh_on(), in_specs=P("x"), out_specs=P("x"))
    np.testing.assert_allclose(jax.jit(mapped)(x), 2 * x + 1, atol=1e-6)


def test_local_dma_runs():
    def kernel(x_ref, out_ref, done):
        pltpu.async_copy(x_ref, out_ref, done).wait()

    x = matrix(8, 128)
    call = pl.pallas_call(kernel, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA])
    np.testing.assert_array_equal(call(x), x)


@pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline without")
def test_a_kernel_pipelines_by_hand():
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    block, in_hbm = pl.BlockSpec((8, 128), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)

    def kernel(*refs):
        pltpu.emit_pipeline(double, grid=(4,), in_specs=[block], out_specs=[block])(*refs)

    x = matrix(32, 128)
    with jax.set_mesh(Mesh(jax.devices()[:1], "x")):
        result = pl.pallas_call(kernel, like(x), in_specs=[in_hbm], out_specs=in_hbm)(x)
    np.testing.assert_array_equal(result, 2 * x)


@pytest.mark.parametrize("count", [1, 2])
def test_each_core_of_a_chip_does_its_part(count):
    x, rows = matrix(16, 128), 16 // count

    def body(x_ref, out_ref):
        def part(scratch):
            core = jax.lax.axis_index("core")
            pltpu.sync_copy(x_ref.at[pl.ds(core * rows, rows)], scratch)
            scratch[...] += core
            pltpu.sync_copy(scratch, out_ref.at[pl.ds(core * rows, rows)])

        pl.run_scoped(part, pltpu.VMEM((rows, 128), x.dtype))

    result = jax.jit(pl.kernel(body, like(x), mesh=cores(count)))(x)
    np.testing.assert_array_equal(result, x + np.float32(np.arange(16) // rows)[:, None])


@pytest.mark.parametrize("count", [1, 2])
def test_a_kernel_keeps_the_interpreter_that_it_asks_for(count):
    x = matrix(16, 128)
    result = scale_and_add(x, x, interpret=pltpu.InterpretParams(num_cores_or_threads=count))
    np.testing.assert_allclose(result, 3 * x, rtol=1e-6)


def test_a_kernel_outside_of_a_shard_map_is_refused_as_on_a_tpu():
    x = shard(matrix(32, 128), mesh_on(), "x")
    with pytest.raises(NotImplementedError, match=r"automatically partitioned.*'scale_and_add'"):
        jax.jit(scale_and_add)(x, x)
    interpreted = jax.jit(functools.partial(scale_and_add, interpret=True))
    np.testing.assert_allclose(interpreted(x, x), 3 * x, rtol=1e-6)


def test_a_kernel_for_sparse_cores_is_refused_only_where_its_values_are_needed():
    def gather(x_ref, out_ref):
        pltpu.sync_copy(x_ref, out_ref)

    with attached("v5p:2x2x1"):
        x, mesh = matrix(8, 128), tpu_sc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        program = jax.jit(pl.kernel(gather, like(x), mesh=mesh))
        with pytest.raises(jax.errors.JaxRuntimeError, match="'gather' is for SparseCores"):
            program(x)
        assert pocketpod.analyze(program.lower(x)).memory.output_bytes == x.nbytes
    with attached("v5p:2x2x1", mode="dry", dry_reads="error"):
        skipped = program(x)
        with pytest.raises(jax.errors.JaxRuntimeError, match="FAILED_PRECONDITION"):
            np.asarray(skipped)


def test_a_gap_in_the_emulation_stops_a_run_and_no_analysis(monkeypatch):
    monkeypatch.setattr(grid, "run", lambda *_: 1 / 0)
    x = matrix(48, 128)
    lowered = jax.jit(scale_and_add).lower(x, x)
    assert pocketpod.analyze(lowered).hbm_traffic_bytes == 3 * x.nbytes
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)has met a gap.*ZeroDivisionError"):
        lowered.compile()
    with pytest.raises(NotImplementedError, match="has met a gap"):
        jax.export.export(jax.jit(scale_and_add))(x, x)


@pytest.mark.parametrize("interpret", [False, True, pltpu.InterpretParams()])
def test_analyze_counts_a_kernel_by_its_cost_estimate(interpret):
    estimate = pl.CostEstimate(flops=10**12, transcendentals=5, bytes_accessed=10**9)
    kernel = functools.partial(scale_and_add, cost_estimate=estimate, interpret=interpret)
    mapped = each_device(lambda x: kernel(kernel(x, x), x), mesh_on())
    lowered = mapped.lower(jax.ShapeDtypeStruct((8 * 1024, 128), np.float32))
    costs = lowered.compile().cost_analysis()
    assert (costs["flops"], costs["transcendentals"]) == pytest.approx((2 * 10**12, 10))
    analysis = pocketpod.analyze(lowered)
    assert (analysis.flops, analysis.hbm_traffic_bytes) == (2 * 10**12, 2 * 10**9)
    assert analysis.memory.temp_bytes == 1024 * 128 * 4
    (temporary,) = (each for each in analysis.memory.largest if each.kind == "temporary")
    assert temporary.source.startswith(__file__)


@pytest.mark.parametrize("stage", [jax.stages.Lowered.compile, lambda lowered: lowered])
def test_without_an_estimate_a_kernel_reads_its_operands_and_writes_its_results(stage):
    x = matrix(8, 128)
    analysis = pocketpod.analyze(stage(jax.jit(scale_and_add).lower(x, x)))
    assert (analysis.flops, analysis.hbm_traffic_bytes) == (0, 3 * x.nbytes)
    assert analysis.memory.temp_bytes == 0


def test_a_kernel_that_updates_in_place_takes_no_room_for_its_result():
    def temporaries(**options):
        def thrice(x, y):
            for _ in range(3):
                y = scale_and_add(x, y, **options)
            return y.sum()

        return pocketpod.analyze(jax.jit(thrice).lower(x, x)).memory.temp_bytes

    x = matrix(64, 128)
    assert (temporaries(), temporaries(input_output_aliases={1: 0})) == (2 * x.nbytes, x.nbytes)


def test_kernels_that_differ_only_in_their_code_are_different_programs():
    def scaled(factor):
        def kernel(x_ref, out_ref):
            out_ref[...] = factor * x_ref[...]

        return jax.jit(pl.pallas_call(kernel, like(x))).lower(x).compile()

    x = matrix(8, 128)
    assert len({scaled(factor).runtime_executable().fingerprint for factor in (2, 3)}) == 2
    np.testing.assert_array_equal(scaled(3)(x), 3 * x)


def test_an_export_for_a_tpu_keeps_the_real_kernel_which_cannot_run():
    x = matrix(32, 128)
    exported = jax.export.export(jax.jit(scale_and_add), platforms=["tpu"])(x, x)
    assert "tpu_custom_call" in exported.mlir_module()
    with pytest.raises(jax.errors.JaxRuntimeError, match="was exported for a TPU"):
        exported.call(x, x)


@pytest.mark.parametrize("batch", ["32", "8 * b"])
def test_an_export_for_pocketpod_runs_in_another_process(tmp_path, batch):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 128"), np.float32)
    (tmp_path / "kernel").write_bytes(jax.export.export(jax.jit(scale_and_add))(x, x).serialize())
    code = f"""
        import jax, numpy as np, pathlib
        exported = jax.export.deserialize(pathlib.Path("{tmp_path}/kernel").read_bytes())
        print(exported.call(*np.ones((2, 32, 128), np.float32)).sum())
    """
    assert float(support.output_of(code)) == 3 * 32 * 128


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_equal_kernels_in_a_loop_and_in_a_branch_that_devices_take_apart_keep_their_own_memory(
    mode,
):
    def body(x, y):
        def layer(_, total):
            return total + scale_and_add(y, y) + scale_and_add(x, y)

        total = jax.lax.fori_loop(0, 3, layer, x * 0)
        is_even = jax.lax.axis_index("y") % 2 == 0
        return jax.lax.cond(is_even, lambda: total + scale_and_add(x, x), lambda: total)

    x, y = np.float32(np.random.default_rng(0).integers(0, 9, (2, 16, 128)))
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x", "y"), "check_vma": False}
    with support.in_mode(mode):
        result = jax.jit(jax.shard_map(body, mesh=mesh_on(), **specs))(x, y[:8])
    total = 3 * (4 * np.tile(y[:8], (2, 1)) + 2 * x)
    np.testing.assert_array_equal(result, np.hstack([total + 3 * x, total] * 2))
