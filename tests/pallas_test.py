"""Pallas kernels for a TPU, which run through JAX's interpreters."""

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
from tests.support import attached, each_device, matrix, mesh_on, shard

like = jax.ShapeDtypeStruct.like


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


@pytest.mark.parametrize("cores", [1, 2])
def test_each_core_of_a_chip_does_its_part(cores):
    x, rows = matrix(16, 128), 16 // cores

    def body(x_ref, out_ref):
        def part(scratch):
            core = jax.lax.axis_index("core")
            pltpu.sync_copy(x_ref.at[pl.ds(core * rows, rows)], scratch)
            scratch[...] += core
            pltpu.sync_copy(scratch, out_ref.at[pl.ds(core * rows, rows)])

        pl.run_scoped(part, pltpu.VMEM((rows, 128), x.dtype))

    make_mesh = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
    mesh = make_mesh(axis_name="core", num_cores=cores)
    result = jax.jit(pl.kernel(body, like(x), mesh=mesh))(x)
    np.testing.assert_array_equal(result, x + np.float32(np.arange(16) // rows)[:, None])


@pytest.mark.parametrize("cores", [1, 2])
def test_a_kernel_keeps_the_interpreter_that_it_asks_for(cores):
    x = matrix(16, 128)
    result = scale_and_add(x, x, interpret=pltpu.InterpretParams(num_cores_or_threads=cores))
    np.testing.assert_allclose(result, 3 * x, rtol=1e-6)


def test_a_kernel_outside_of_a_shard_map_is_refused_as_on_a_tpu():
    x = shard(matrix(32, 128), mesh_on(), "x")
    with pytest.raises(NotImplementedError, match=r"automatically partitioned.*'scale_and_add'"):
        jax.jit(scale_and_add)(x, x)
    interpreted = jax.jit(functools.partial(scale_and_add, interpret=True))
    np.testing.assert_allclose(interpreted(x, x), 3 * x, rtol=1e-6)


def test_hardware_random_numbers_are_refused_and_not_taken_for_zeros():
    def dropout(out_ref):
        pltpu.prng_seed(7)
        out_ref[...] = pltpu.prng_random_bits(out_ref.shape)

    program = jax.jit(pl.pallas_call(dropout, jax.ShapeDtypeStruct((8, 128), np.int32)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="'dropout' uses a TPU's hardware random"):
        program()
    assert pocketpod.analyze(program.lower()).memory.output_bytes == 4096
    with attached("v5e-8", mode="dry", dry_reads="error"):
        skipped = program()
        with pytest.raises(jax.errors.JaxRuntimeError, match="FAILED_PRECONDITION"):
            np.asarray(skipped)


def test_a_kernel_for_sparse_cores_says_so():
    def gather(x_ref, out_ref):
        pltpu.sync_copy(x_ref, out_ref)

    with attached("v5p:2x2x1"):
        x, mesh = matrix(8, 128), tpu_sc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        with pytest.raises(jax.errors.JaxRuntimeError, match="'gather' is for SparseCores"):
            jax.jit(pl.kernel(gather, like(x), mesh=mesh))(x)


@pytest.mark.parametrize("interpret", [False, True, pltpu.InterpretParams()])
def test_analyze_counts_a_kernel_by_its_cost_estimate(interpret):
    estimate = pl.CostEstimate(flops=10**12, transcendentals=0, bytes_accessed=10**9)
    kernel = functools.partial(scale_and_add, cost_estimate=estimate, interpret=interpret)
    mapped = each_device(lambda x: kernel(kernel(x, x), x), mesh_on())
    lowered = mapped.lower(jax.ShapeDtypeStruct((8 * 1024, 128), np.float32))
    assert lowered.compile().cost_analysis()["flops"] == pytest.approx(2 * 10**12)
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
