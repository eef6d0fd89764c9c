"""The devices pass for TPUs, and Pallas kernels run on them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from tests.support import matrix, mesh_on, output_of, shard


def test_devices_answer_to_tpu_while_the_client_keeps_its_name():
    device = jax.devices()[0]
    assert (jax.default_backend(), device.platform) == ("tpu", "tpu")
    assert jax.devices("tpu") == jax.local_devices(backend="tpu") == jax.devices("pocketpod")
    assert device.client.platform == "pocketpod"
    assert "pocketpod" in repr(device)
    assert jax.devices("cpu")[0].platform == "cpu"
    assert pltpu.get_tpu_info().chip_version.value == "v5e"


def test_without_posing_every_name_is_pocketpod():
    code = """
        import jax, pytest
        branches = dict(tpu=lambda: 0, cpu=lambda: 1, default=lambda: 2)
        taken = jax.lax.platform_dependent(**branches)
        print(jax.default_backend(), jax.devices()[0].platform, taken)
        with pytest.raises(RuntimeError):
            jax.devices("tpu")
    """
    assert output_of(code, POCKETPOD_POSE_AS_TPU="off") == "pocketpod pocketpod 1"


def test_lowering_under_an_abstract_mesh_is_for_pocketpod():
    x = shard(matrix(), mesh_on())
    with jax.sharding.use_abstract_mesh(mesh_on().abstract_mesh):
        text = jax.jit(jnp.linalg.qr).lower(x).as_text()
    assert "lapack" in text


def test_our_hooks_are_not_taken_for_the_users_source():
    text = jax.jit(jnp.sin).lower(1.0).as_text(debug_info=True)
    assert "posing_test.py" in text
    assert "compat/" not in text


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


def test_a_kernel_keeps_the_interpreter_that_it_asks_for():
    x = matrix(16, 128)
    result = scale_and_add(x, x, interpret=pltpu.InterpretParams())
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
