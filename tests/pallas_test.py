"""Pallas kernels for a TPU, which run through JAX's interpreters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tests.support import matrix, mesh_on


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
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct.like(x))(x)

    x = matrix(16, 128)
    mapped = jax.shard_map(body, mesh=mesh_on(), in_specs=P("x"), out_specs=P("x"))
    np.testing.assert_allclose(jax.jit(mapped)(x), 2 * x + 1, atol=1e-6)


@pytest.mark.parametrize("remote", [False, True])
def test_local_dma_runs_and_remote_dma_names_the_interpreter_that_it_needs(remote):
    def kernel(x_ref, out_ref, sent, received):
        if remote:
            peer = (1 - jax.lax.axis_index("x"),)
            copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, peer)
        else:
            copy = pltpu.make_async_copy(x_ref, out_ref, sent)
        copy.start()
        copy.wait()

    def run(x, **options):
        shape, semaphores = jax.ShapeDtypeStruct((8, 128), x.dtype), [pltpu.SemaphoreType.DMA] * 2
        call = pl.pallas_call(kernel, shape, scratch_shapes=semaphores, **options)
        mesh = Mesh(jax.devices()[:2], "x")
        mapped = jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        return jax.jit(mapped)(x)

    x = matrix(16, 128)
    if remote:
        with pytest.raises(NotImplementedError, match="InterpretParams"):
            run(x)
        np.testing.assert_array_equal(run(x, interpret=pltpu.InterpretParams()), np.roll(x, 8, 0))
    else:
        np.testing.assert_array_equal(run(x), x)


@pytest.mark.parametrize("cores", [1, 2])
def test_a_kernel_keeps_the_interpreter_that_it_asks_for(cores):
    x = matrix(16, 128)
    result = scale_and_add(x, x, interpret=pltpu.InterpretParams(num_cores_or_threads=cores))
    np.testing.assert_allclose(result, 3 * x, rtol=1e-6)


def test_a_kernel_stays_recognisable_with_its_cost_estimate():
    estimate = pl.CostEstimate(flops=8192, transcendentals=0, bytes_accessed=49152)
    program = jax.jit(lambda x: jnp.sin(scale_and_add(x, x, cost_estimate=estimate)))
    lowered = program.lower(matrix(32, 128))
    (kernel,) = (line for line in lowered.as_text().splitlines() if "pocketpod.kernel" in line)
    assert 'flops = 8192 : i64, name = "scale_and_add"' in kernel
    scope = "pocketpod.kernel[name=scale_and_add flops=8192 transcendentals=0 bytes_accessed=49152]"
    lines = lowered.compile().as_text().splitlines()
    assert any(scope in line for line in lines if " multiply(" in line)
    assert not any(scope in line for line in lines if " sine(" in line)
