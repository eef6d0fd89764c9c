"""Pallas kernels with DMA and semaphores between devices."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh

import pocketpod
from tests import jobs, support
from tests.support import each_device, matrix, mesh_on

ROWS = 8


def shift(x, axis="y", by=1, start=0, **options):
    """Sends `x` so many devices along `axis`, once those are ready for it."""

    def send(start_ref, x_ref, out_ref, sent, received):
        def at(offset):
            return {axis: (lax.axis_index(axis) + offset) % lax.axis_size(axis)}

        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=at(-by))
        pl.semaphore_wait(barrier)
        rows = x_ref.at[pl.ds(start_ref[0], x.shape[0])]
        pltpu.async_remote_copy(rows, out_ref, sent, received, at(by)).wait()

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        send,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), in_hbm],
        out_specs=in_hbm,
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        compiler_params=pltpu.CompilerParams(collective_id=0),
        **options,
    )(jax.numpy.int32(start)[None], x)


def rolled(x, axis=1, by=1):
    return np.roll(x.reshape(2, 4, -1), by, axis).reshape(x.shape)


@pytest.mark.parametrize("options", [{}, {"interpret": pltpu.InterpretParams()}])
def test_a_kernel_sends_to_its_neighbour(options):
    x = matrix(8 * ROWS, 128)
    result = each_device(lambda x: shift(x, **options), mesh_on())(x)
    np.testing.assert_array_equal(result, rolled(x))


def test_kernels_that_do_not_depend_on_each_other_keep_their_own_data():
    def several(x):
        return [shift(x), shift(2 * x), shift(x, "x"), shift(x, by=3)]

    x, mapped = matrix(8 * 256, 128), each_device(several, mesh_on())
    expected = [rolled(x), rolled(2 * x), rolled(x, axis=0), rolled(x, by=3)]
    for results in [mapped(x) for _ in range(3)]:
        np.testing.assert_array_equal(results, expected)


def test_a_kernel_runs_under_scan_checkpoint_and_a_custom_gradient():
    send = jax.custom_vjp(lambda x: shift(x))
    send.defvjp(lambda x: (shift(x), None), lambda _, gradient: (shift(gradient, by=-1),))

    def gradient(move, platform):
        layer = jax.checkpoint(lambda x, _: (jax.numpy.sin(move(x)) + x, None))
        layers = each_device(lambda x: lax.scan(layer, x, length=2)[0], mesh_on(platform))
        return jax.jit(jax.grad(lambda x: (layers(x) ** 2).sum()))(matrix(8 * ROWS, 128))

    ring = [(i, (i + 1) % 4) for i in range(4)]
    expected = gradient(lambda x: lax.ppermute(x, "y", ring), "cpu")
    np.testing.assert_allclose(gradient(send, "pocketpod"), expected, rtol=1e-5, atol=1e-5)


def test_a_kernel_that_fails_on_one_device_says_why_and_leaves_the_next_one_working():
    x = matrix(8 * ROWS, 128)
    beyond = each_device(lambda x: shift(x, start=8 * (lax.axis_index("y") == 2)), mesh_on())
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)kernel 'send' failed.*[Oo]ut.of.bounds"
    ):
        beyond(x).block_until_ready()
    np.testing.assert_array_equal(each_device(shift, mesh_on())(x), rolled(x))


def test_above_16_devices_it_runs_unfolded_and_the_mode_fold_names_it():
    x = matrix(32 * ROWS, 128)
    with support.attached("v5e:4x8") as devices:
        result = each_device(shift, Mesh(devices, "y"))(x)
        np.testing.assert_array_equal(result, np.roll(x, ROWS, 0))
    with (
        support.in_mode("fold"),
        pytest.raises(Exception, match=f"pallas_call 'send' at {__file__}"),
    ):
        each_device(shift, mesh_on())(x)


@pytest.mark.parametrize("spec", [jax.P("y"), jax.P()], ids=["split", "unchecked replicas"])
def test_a_dry_run_on_a_large_pod_skips_it_and_computes_the_rest(spec):
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def body(x):
        return shift(x), pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    with support.attached("v5p:8x8x8", mode="dry", dry_reads="error") as devices:
        mesh, x = Mesh(devices, "y"), matrix(512 * ROWS if spec else ROWS, 128)
        mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        sent, doubled = jax.jit(mapped)(x)
        np.testing.assert_array_equal(doubled, 2 * x)
        with pytest.raises(jax.errors.JaxRuntimeError, match="FAILED_PRECONDITION"):
            np.asarray(sent)


def test_analyze_sees_one_op_and_none_of_the_interpreters_exchanges():
    analysis = pocketpod.analyze(each_device(shift, mesh_on()).lower(matrix(8 * ROWS, 128)))
    assert (analysis.collectives, analysis.memory.temp_bytes) == ((), 0)


def test_exit_waits_for_a_kernel_in_flight():
    code = """
        import jax
        from tests.pallas_remote_test import each_device, shift
        def body(x):
            jax.debug.print("{}", shift(x + jax.lax.axis_index("y"))[0, 0])
        mesh = jax.sharding.Mesh(jax.devices()[:2], "y")
        each_device(body, mesh)(jax.numpy.zeros((16, 128), int))
    """
    assert sorted(support.output_of(code).split()) == ["0", "1"]


def test_across_hosts_it_is_refused(tmp_path):
    code = """
        from tests.pallas_remote_test import each_device, shift
        mesh = jax.sharding.Mesh(jax.devices(), "y")
        each_device(shift, mesh)(np.ones((64, 8))).block_until_ready()
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert result.returncode == 1
    assert "'send' are on several hosts" in result.stderr
