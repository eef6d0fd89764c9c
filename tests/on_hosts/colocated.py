"""Colocated Python, on any number of hosts. colocated_test.py runs these in one process too."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import colocated_python
from jax.experimental.colocated_python import colocated_cpu_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.on_hosts.support import assert_holds, over, spread

VALUES = np.arange(256 * 16, dtype=np.float32).reshape(256, 16)


def beside(spec=P("x")):
    return NamedSharding(colocated_cpu_devices(over().mesh), spec)


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def test_each_pod_device_has_a_cpu_device_of_its_own_on_its_host():
    pod, cpu = jax.devices(), colocated_cpu_devices(jax.devices())
    assert {device.client.platform for device in cpu} == {"cpu"}
    assert len(set(cpu)) == len(pod)
    assert [d.process_index for d in cpu] == [d.process_index for d in pod]
    assert colocated_cpu_devices(pod[::-3]) == cpu[::-3]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.int4, bool, np.complex64])
@pytest.mark.parametrize("spec", [P("x"), P()])
def test_an_array_moves_there_and_back(dtype, spec):
    values = (VALUES % 7).astype(dtype)
    there = jax.device_put(spread(values, over(spec=spec)), beside(spec))
    assert there.sharding == beside(spec)
    assert_holds(there, values)
    back = jax.device_put(there, over(spec=spec))
    assert back.sharding == over(spec=spec)
    assert_holds(back, values)


def test_it_is_resharded_on_the_way_if_need_be():
    assert_holds(jax.device_put(spread(VALUES, over()), beside(P())), VALUES)
    assert_holds(jax.device_put(spread(VALUES, beside()), over(spec=P(None, "x"))), VALUES)
    backwards = NamedSharding(Mesh(beside().mesh.devices[::-1], ("x",)), P("x"))
    assert_holds(jax.device_put(spread(VALUES, over()), backwards), VALUES)


def test_keys_scalars_and_empty_arrays_move_too():
    keys = jax.jit(lambda: jax.random.split(jax.random.key(0), 32), out_shardings=over())()
    back = jax.device_put(jax.device_put(keys, beside()), over())
    assert (back.dtype, bool((back == keys).all())) == (keys.dtype, True)
    for values in (np.array(3, np.int32), VALUES[:, :0]):
        there = jax.device_put(spread(values, over(spec=P())), beside(P()))
        assert_holds(jax.device_put(there, over(spec=P())), values)


def test_neither_way_copies_unless_it_is_asked_to():
    x = spread(VALUES, over()) + 1
    there = jax.device_put(x, beside())
    assert addresses(there) == addresses(x)
    made_there = there + 1
    assert addresses(jax.device_put(made_there, over())) == addresses(made_there)
    for source, target in ((x, beside()), (made_there, over())):
        copied = jax.device_put(source, target, may_alias=False)
        assert not set(addresses(copied)) & set(addresses(source))


@pytest.fixture(params=[False, True], ids=["python", "cpp"])
def either_way_to_upload(request):
    if not hasattr(jax.config, "jax_use_cpp_shard_args"):
        yield
        return
    before = jax.config.jax_use_cpp_shard_args
    jax.config.update("jax_use_cpp_shard_args", request.param)
    yield
    jax.config.update("jax_use_cpp_shard_args", before)


def test_refilling_a_loaders_buffer_does_not_change_the_batch_on_the_pod(either_way_to_upload):
    room = np.zeros(VALUES.size + 16, np.float32)
    buffer = room[-room.ctypes.data % 64 // 4 :][: VALUES.size].reshape(VALUES.shape)
    buffer[...] = VALUES
    on_cpus = jax.make_array_from_callback(VALUES.shape, beside(), buffer.__getitem__)
    on_one = jax.device_put(buffer, jax.local_devices(backend="cpu")[0])
    assert addresses(on_one) == [buffer.ctypes.data]
    batch, whole = jax.device_put([on_cpus, on_one], [over(), jax.local_devices()[0]])
    jax.block_until_ready((batch, whole))
    buffer[...] = -1
    assert_holds(batch, VALUES)
    assert_holds(whole, VALUES)


def test_donating_either_side_leaves_the_other_as_it_was():
    clear = jax.jit(lambda x: 0 * x, donate_argnums=0)
    for source, target in ((over(), beside()), (beside(), over())):
        for donated in (0, 1):
            x = spread(VALUES, source) + 1
            pair = [x, jax.device_put(x, target)]
            assert_holds(clear(pair.pop(donated)), 0 * VALUES)
            assert_holds(pair[0], VALUES + 1)


def test_functions_take_trees_and_capture_shardings():
    whole = beside(P())

    @colocated_python.colocated_python
    def describe(tree):
        return {"next": tree["x"] + 1, "rows": spread(np.int32(len(tree["x"]))[...], whole)}

    result = describe({"x": jax.device_put(spread(VALUES, over()), beside())})
    assert_holds(jax.device_put(result["next"], over()), VALUES + 1)
    assert (result["rows"].sharding, int(result["rows"])) == (whole, 256)


def test_a_specialized_function_needs_no_arguments():
    sharding = beside()
    load = colocated_python.colocated_python(lambda: spread(VALUES, sharding)).specialize(
        out_specs_fn=lambda: jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=sharding),
        devices=sharding.mesh.devices.tolist(),
    )
    assert jax.device_put(load(), over()).sum() == VALUES.sum()


def test_strings_and_bytes():
    sharding = NamedSharding(Mesh(colocated_cpu_devices(jax.local_devices()[-1:]), "x"), P())
    words = np.array(["pocket", "p\0d"], np.dtypes.StringDType())
    shout = colocated_python.colocated_python(
        lambda x: jax.device_put(np.strings.upper(np.asarray(x)), x.sharding)
    )
    assert np.asarray(shout(jax.device_put(words, sharding))).tolist() == ["POCKET", "P\0D"]


EVENTS = []
SECOND_HAS_RUN = threading.Event()


def note(event):
    """Records an event. This function is pickled by name, so it sees this module's globals."""
    EVENTS.append(event)


def meet(x, is_first):
    assert SECOND_HAS_RUN.wait(60) if is_first else not SECOND_HAS_RUN.set()
    return x


def test_an_object_keeps_its_state_in_call_order_and_ends_with_its_handle():
    @colocated_python.colocated_python_class
    class Counter:
        def __init__(self):
            self.count = 0

        def add(self, x):
            self.count += 1
            return x + self.count

        def __del__(self):
            note(self.count)

    counter, x = Counter(), spread(VALUES, beside())
    for count, result in enumerate([counter.add(x) for _ in range(3)], 1):
        assert_holds(result, VALUES + count)
    del counter
    gc.collect()
    assert EVENTS == [3]


def test_calls_from_two_threads_run_at_once():
    x, results = spread(VALUES, beside()), []

    def call(is_first):
        function = colocated_python.colocated_python(lambda x: meet(x, is_first))
        results.append(function.specialize(out_specs_fn=lambda x: x)(x).block_until_ready())

    threads = [threading.Thread(target=call, args=(is_first,)) for is_first in (True, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 2
