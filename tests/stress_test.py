"""Long runs, many threads and abrupt changes. benchmarks/stress.py has the long runs in full."""

import concurrent.futures
import gc
import random
import threading

import jax
import jax.experimental
import jax.extend
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import measuring, stress
from pocketpod.compat.testing import forget_failed_effects
from tests import support
from tests.support import each_device, mesh_on, shard


@pytest.mark.parametrize(
    ("kind", "rounds", "mode"),
    [
        (stress.steps, 6000, "spmd"),
        (stress.steps, 6000, "fold"),
        (stress.transfers, 1000, "spmd"),
        (stress.compiles, 40, "spmd"),
        (stress.compiles, 40, "fold"),
    ],
)
def test_a_long_run_stays_flat(kind, rounds, mode):
    grown = measuring.in_new_process(stress.growth, kind, rounds, mode)
    assert (grown.files, grown.hbm_bytes) == (0, 0)
    assert grown.threads <= 4
    assert grown.megabytes < 8


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_eight_threads_dispatch_donate_copy_delete_and_collect(mode):
    devices = jax.devices()
    meshes = [Mesh(each, "x") for each in (devices, devices[::-1], devices[4:])]
    # Between replicas on overlapping meshes, JAX itself aliases in spite of may_alias=False.
    places = [NamedSharding(mesh, P("x")) for mesh in meshes] + [NamedSharding(meshes[0], P())]
    add = jax.jit(lambda x: x + 1 + (x.max() - x.min()))
    add_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)
    shared = [jax.device_put(np.full((8, 512), -1, np.int32), each) for each in places]

    def work(seed):
        """Each array is kept with the number that it should be full of."""
        choose, held, checked = random.Random(seed).choice, [], 0
        for step in range(250):
            held.append((jax.device_put(choose(shared), choose(places), may_alias=False), -1))
            x, value = held.pop(choose(range(len(held))))
            action = choose(["add", "donate", "copy", "offload", "delete", "drop", "read"])
            if action == "copy":
                held += [(x, value), (jax.device_put(x, choose(places), may_alias=False), value)]
            elif action == "offload":
                on_host = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
                held.append((jax.device_put(on_host, x.sharding), value))
            elif action == "add":
                held += [(x, value), (add(x), value + 1)]
            elif action == "donate":
                held.append((add_in_place(add(x)), value + 2))
                held.append((add_in_place(x), value + 1))
            elif action == "delete":
                held.append((add(x), value + 1))
                x.delete()
            elif action == "drop":
                cycle = [x]
                cycle.append(cycle)
                gc.collect(step % 2)
            while len(held) > (6 if step < 249 else 0):
                x, value = held.pop(0)
                np.testing.assert_array_equal(x, value)
                checked += 1
        return checked

    with support.in_mode(mode), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert min(pool.map(work, range(8))) > 100
    for each in shared:
        np.testing.assert_array_equal(each, -1)


@pytest.mark.parametrize(
    ("pod", "mode"), [("v5e-8", "spmd"), ("v5e:4x8", "spmd"), ("v5e:8x8", "fold")]
)
@pytest.mark.parametrize("callback", [jax.pure_callback, jax.experimental.io_callback])
def test_a_callback_that_raises_on_one_device_of_many_is_an_exception(pod, mode, callback):
    def check(x):
        if x[0] == 5:
            raise ValueError("not on the sixth")
        return x

    def body(x):
        return lax.fori_loop(0, 3, lambda _, y: lax.psum(callback(check, x, x), "x") + y, x)

    with support.attached(pod, mode=mode) as devices:
        mapped, count = each_device(body, Mesh(devices, "x")), len(devices)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="not on the sixth"):
            mapped(np.arange(count)).block_until_ready()
        forget_failed_effects()
        np.testing.assert_array_equal(mapped(np.ones(count, int)), 3 * count + 1)


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
@pytest.mark.parametrize("clear", [jax.clear_caches, jax.extend.backend.clear_backends])
def test_caches_and_backends_can_be_cleared_with_work_in_flight(mode, clear):
    release = threading.Event()

    def held_back(x):
        assert release.wait(support.TIMEOUT_SECONDS)
        return x

    def start():
        x = shard(np.arange(8), mesh_on(), "x")
        x = jax.jit(lambda x: jax.pure_callback(held_back, x, x), out_shardings=x.sharding)(x)
        return jax.jit(lambda x: x + x.sum(), donate_argnums=0)(x)

    with support.attached("v5e-8", mode=mode):
        timer = threading.Timer(0.5, release.set)
        timer.start()
        pending = start()
        clear()
        gc.collect()
        timer.join()
        for result in (pending, start()):
            np.testing.assert_array_equal(result, np.arange(8) + 28)


def test_a_process_may_start_with_eight_threads_that_compile():
    code = """
        import concurrent.futures, sys, jax, numpy as np
        sys.setswitchinterval(1e-6)
        programs = [jax.jit(lambda x, i=i: x * i).lower(np.int32(0)) for i in range(8)]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            print(sum(pool.map(lambda each: int(each.compile()(np.int32(1))), programs)))
    """
    assert support.output_of(code) == "28"


def test_backends_that_were_cleared_leave_no_threads_behind():
    code = """
        import gc, jax, jax.extend, psutil
        counts = []
        for _ in range(12):
            sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
            assert jax.device_put(jax.numpy.arange(8), sharding).sum() == 28
            del sharding
            jax.extend.backend.clear_backends()
            gc.collect()
            counts.append(psutil.Process().num_threads())
        print(counts[-1] - counts[3])
    """
    assert int(support.output_of(code)) < 8


def test_a_compile_makes_no_classes_for_the_garbage_collector():
    code = """
        import gc, jax
        for factor in (2, 3):
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL if factor == 3 else 0)
            jax.jit(lambda x: x * factor)(1.0)
        gc.collect()
        print([each for each in gc.garbage if isinstance(each, type)])
    """
    assert support.output_of(code) == "[]"
