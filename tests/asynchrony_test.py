"""Dispatch that does not wait, many threads, Ctrl-C and exit."""

import concurrent.futures
import signal
import textwrap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from tests.support import mesh_on, output_of, shard


def test_dispatch_and_copies_return_before_their_inputs_are_ready():
    release = threading.Event()

    def held_back(x):
        assert release.wait(support.TIMEOUT_SECONDS)
        return x

    x = jnp.arange(8.0)
    pending = jax.jit(lambda x: jax.pure_callback(held_back, jax.typeof(x), x))(x)
    try:
        copy = jax.device_put(pending + 1, jax.devices()[3])
        result = jax.jit(jnp.sum)(shard(copy, mesh_on()))
        result.copy_to_host_async()
        assert not any(array.is_ready() for array in (pending, copy, result))
    finally:
        release.set()
    assert result == 36


def test_a_program_of_the_cpu_backend_can_take_an_array_that_is_not_ready():
    # jaxlib moves such an array with the GIL held. If that hangs, this process could not tell.
    code = """
        import time, jax, jax.numpy as jnp
        nap = lambda x: time.sleep(0.2) or x
        slow = jax.jit(lambda x: jax.pure_callback(nap, jax.typeof(x), x))
        on_cpu = jax.device_put(jnp.ones(3), jax.devices("cpu")[0])
        print([int((on_cpu + slow(jnp.ones(3))).sum()) for _ in range(3)])
    """
    assert output_of(code) == "[6, 6, 6]"


def test_hundreds_of_collectives_can_be_dispatched_without_waiting():
    rotate = jax.jit(lambda x: jnp.roll(x, 1) + x.min(), donate_argnums=0)
    x = shard(np.arange(8), mesh_on(), ("x", "y"))
    for _ in range(403):
        x = rotate(x)
    np.testing.assert_array_equal(x, np.roll(np.arange(8), 403))


def test_threads_dispatch_copy_donate_and_read_at_once():
    mesh = mesh_on()
    shared = shard(np.ones((8, 64), np.float32), mesh, "x", "y")
    step = jax.jit(lambda x, y: x + y.mean(), donate_argnums=0, out_shardings=shared.sharding)

    def work(start):
        x = shard(np.full((8, 64), start, np.float32), mesh, "x", "y")
        for i in range(60):
            snapshot = jax.device_put(x.addressable_data(0), jax.devices()[1 + start % 7])
            x = step(x, shared)
            if i % 10 == 0:
                assert (np.asarray(snapshot * 2) == 2 * (start + i)).all()
        return x.min(), x.max()

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(12))) == [(start + 60,) * 2 for start in range(12)]


BUSY = textwrap.dedent("""
    import jax, jax.numpy as jnp, numpy as np
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    x = jax.device_put(np.ones((256, 256), np.float32), sharding)
    step = jax.jit(lambda x: jnp.tanh(x @ x))
    forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jnp.abs, x))
    step(x).block_until_ready(), forever(-1.0).block_until_ready()
""")


def test_exit_is_clean_with_work_in_flight():
    assert output_of(BUSY + "for _ in range(100): x = step(x)\nprint('done')") == "done"


def test_effects_and_exit_handlers_still_run_at_exit():
    code = "import atexit; atexit.register(lambda: print(step(x).sum()))\n" + BUSY
    code += "jax.jit(lambda x: jax.debug.print('{}', x.max()))(step(x))"
    assert output_of(code).split() == ["1.0", "65536.0"]


def test_what_a_finished_thread_dispatched_still_runs_at_exit():
    code = """
        import threading, time, jax
        report = jax.jit(lambda i: jax.debug.callback(lambda i: time.sleep(0.1) or print(i), i))
        threading.Thread(target=lambda: [report(i) for i in range(5)]).start()
    """
    assert output_of(code).split() == list("01234")


def test_without_posing_a_forked_child_can_run_what_was_compiled_before():
    code = """
        import os, warnings, jax
        count = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, total: total + i, 0))
        count(3).block_until_ready()
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            print(count(5), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(code, POCKETPOD_POSE_AS_TPU="0") == "10"


@pytest.mark.parametrize(
    "work",
    [
        "forever(1.0).block_until_ready()",
        "float(forever(1.0))",
        "while True: x = step(x)",
        "while True: np.asarray(step(np.ones((8, 8))))",
    ],
)
def test_ctrl_c_raises_keyboard_interrupt_and_ends_the_process(work):
    interrupt = "import os, threading; threading.Timer(1, os.kill, (os.getpid(), 2)).start()\n"
    handler = "import signal; signal.signal(2, signal.default_int_handler)\n"
    result = support.python("-c", BUSY + handler + interrupt + work)
    assert result.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in result.stderr


@pytest.mark.parametrize("exception", ["KeyboardInterrupt", "TimeoutError"])
def test_arrays_stay_good_however_often_a_signal_handler_raises(exception):
    code = f"""
        import signal, sys, jax, numpy as np
        sys.unraisablehook = id  # Python drops what is raised inside a finalizer or a gc callback.
        double = jax.jit(lambda x: x * 2)
        np.asarray(double(np.zeros(4, np.int32)))
        armed = False

        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise {exception}

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0007, 0.0007)
        interrupts = 0
        while interrupts < 300:
            results = []
            try:
                while True:
                    armed = True
                    results.append(double(np.full(4, interrupts, np.int32)))
                    np.asarray(results[-1])
            except {exception}:
                assert all(np.asarray(y)[0] == 2 * interrupts for y in results)
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(interrupts)
    """
    assert output_of(code) == "300"


STUCK = textwrap.dedent("""
    import atexit, os, signal, threading, jax, jax.numpy as jnp, numpy as np
    from jax.experimental import io_callback
    signal.signal(2, signal.default_int_handler)
    atexit.register(print, "exit handler")
    ctrl_c = threading.Timer(0.3, os.kill, (os.getpid(), 2))
    ctrl_c.daemon = True

    def never_returns(*_):
        ctrl_c.start()
        threading.Event().wait()

    stuck = jax.jit(lambda x: io_callback(never_returns, x, x))
""")
STUCK_KERNEL = """
import sys, time, traceback
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def body(x, out, semaphore):
    pl.semaphore_wait(semaphore)

make_mesh = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
mesh, scratch = make_mesh(axis_name="core", num_cores=2), [pltpu.SemaphoreType.REGULAR]
options = {"mesh": mesh, "scratch_types": scratch, "interpret": pltpu.InterpretParams()}
kernel = pl.kernel(body, jax.ShapeDtypeStruct((8, 128), "f"), **options)
pending = jax.jit(kernel)(np.ones((8, 128), "f"))
# The interpreter has a thread for each core, which Python must not wait for at exit.
stacks = lambda: str([*map(traceback.format_stack, sys._current_frames().values())])
while "in semaphore_" + "wait" not in stacks():
    time.sleep(0.05)
ctrl_c.start()
pending.block_until_ready()
"""


@pytest.mark.parametrize(
    "wait",
    [
        "stuck(1.0).block_until_ready()",
        "stuck(1.0), jax.effects_barrier()",
        "stuck(1.0).unsafe_buffer_pointer()",
        "jax.device_put(1.0, jax.devices('cpu')[0]) + stuck(1.0)",
        pytest.param("stuck(1.0)", id="at exit"),
        pytest.param(STUCK_KERNEL, id="a kernel"),
    ],
)
def test_ctrl_c_ends_a_process_whose_callback_is_stuck(wait):
    result = support.python("-c", STUCK + wait)
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "exit handler\n"), result.stderr
