"""Which executor a program gets, and what is said when none can run it."""

from unittest import mock

import jax
import numpy as np
import psutil
import pytest
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod.compat import xla
from tests.support import attached, in_mode, shard


@pytest.fixture(scope="module", autouse=True)
def large_pod():
    with attached("v5p:8x8x16"):
        yield


def line_of(devices):
    return Mesh(jax.devices()[:devices], "x")


def is_folded(devices):
    """Tells by whether the shards of a result lie side by side in one array."""
    x = jax.jit(lambda x: x + 1)(shard(np.zeros(devices), line_of(devices), "x"))
    first, second = (each.data.unsafe_buffer_pointer() for each in x.addressable_shards[:2])
    return second - first == x.itemsize


@custom_partitioning
def centre(x):
    return x - x.mean()


centre.def_partition(
    # Each device centres its own shard, which no program on the whole array would do.
    lambda mesh, arguments, result: (mesh, centre.fun, result.sharding, (result.sharding,)),
    sharding_rule="i -> i",
)


def run_centre(devices):
    return jax.jit(lambda x: centre(x))(shard(np.arange(2.0 * devices), line_of(devices), "x"))


def run_remote_copy(devices):
    def kernel(x_ref, out_ref, sent, received):
        peer = (jax.lax.axis_index("x") ^ 1,)
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, peer)
        copy.start()
        copy.wait()

    def swap(x):
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
            interpret=pltpu.InterpretParams(),
            name="swap",
        )(x)

    mapped = jax.shard_map(
        swap, mesh=line_of(devices), in_specs=P("x"), out_specs=P("x"), check_vma=False
    )
    return jax.jit(mapped)(np.arange(devices, dtype=np.float32).repeat(8 * 128).reshape(-1, 128))


@pytest.mark.parametrize(
    ("mode", "devices", "folded"),
    [("auto", 16, False), ("auto", 17, True), ("fold", 2, True), ("spmd", 17, False)],
)
def test_the_mode_and_the_programs_size_choose(mode, devices, folded):
    with in_mode(mode):
        assert is_folded(devices) == folded


def test_auto_runs_what_cannot_be_folded_as_spmd():
    np.testing.assert_array_equal(run_centre(32), [-0.5, 0.5] * 32)
    np.testing.assert_array_equal(np.asarray(run_remote_copy(18))[::8, 0], np.arange(18) ^ 1)


def test_beyond_256_devices_the_error_names_the_op_and_its_line():
    message = r"custom_partitioning at .*modes_test.py:\d+\. It spans 257 devices"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run_centre(257)


def test_the_mode_fold_refuses_what_it_cannot_fold():
    with in_mode("fold"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"custom_partitioning at .*_test.py:"):
            run_centre(4)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"pallas_call 'swap' at .*_test.py:"):
            run_remote_copy(2)


def test_an_op_on_each_shard_is_compiled_once():
    x = shard(np.arange(3 * 40), line_of(40), "x")
    with mock.patch.object(xla, "compile_module", wraps=xla.compile_module) as compile_module:
        tails = [jax.lax.slice(each.data, [1], [3]) for each in x.addressable_shards]
    assert compile_module.call_count == 1
    assert [tail.device for tail in tails] == jax.devices()[:40]
    np.testing.assert_array_equal(tails, np.arange(3 * 40).reshape(40, 3)[:, 1:])


def test_a_thousand_devices_need_no_threads_of_their_own():
    mesh = Mesh(np.reshape(jax.devices(), (64, 16)), ("x", "y"))
    threads = psutil.Process().num_threads()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x", "y"), out_specs=P("x"))
    def shifted_sums(x):
        return jax.lax.psum(jax.lax.ppermute(x, "x", [(i, (i + 1) % 64) for i in range(64)]), "y")

    values = np.arange(128 * 32).reshape(128, 32)
    result = shifted_sums(jax.device_put(values, NamedSharding(mesh, P("x", "y"))))
    np.testing.assert_array_equal(result, np.roll(values, 2, 0).reshape(128, 16, 2).sum(1))
    assert psutil.Process().num_threads() < threads + 20
