"""A pod that several processes share behaves as the real one."""

import numpy as np
import pytest

from tests import jobs, support
from tests.jobs import lines_of

# With this, host 1 goes on only after host 0's script has ended and its exit has had time to begin.
AFTER_HOST_0 = """
        import atexit
        if host == 0:
            atexit.register(os.mkdir, __file__ + ".ended")
        else:
            while not os.path.exists(__file__ + ".ended"):
                time.sleep(0.01)
            time.sleep(0.2)
"""


def test_the_cases_that_every_host_runs():
    jobs.run_cases(["programs", "copies", "colocated"])


def test_a_process_takes_several_hosts_and_may_call_initialize(tmp_path):
    code = """
        import jax
        jax.distributed.initialize()
        hosts = sorted({device.host_index for device in jax.local_devices()})
        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(8))[0]
        print(jax.process_index(), hosts, [device.id for device in jax.devices()], total)
        jax.distributed.shutdown()
        print(jax.numpy.ones(2).sum())
    """
    result = jobs.run(jobs.script(tmp_path, code, prelude=""), pod="v5e:4x4 --quiet")
    assert (result.returncode, result.stderr) == (0, "")
    ids = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]
    assert lines_of(0, result.stdout) == [f"0 [0, 1] {ids} 16.0", "2.0"]
    assert lines_of(1, result.stdout) == [f"1 [2, 3] {ids} 16.0", "2.0"]


def test_without_initialize_a_script_gets_its_devices_and_nothing_more(tmp_path):
    code = """
        import orbax.checkpoint as ocp, pytest
        from jax._src import distributed
        from jax.experimental import colocated_python, multihost_utils
        assert not jax.distributed.is_initialized()
        assert vars(distributed.global_state) == vars(distributed.State())
        with pytest.raises(ValueError, match="initialize"):
            with ocp.CheckpointManager(sys.argv[1]) as manager:
                manager.save(0, args=ocp.args.StandardSave({"x": x}))
        with pytest.raises(RuntimeError, match="must be called before any JAX calls"):
            jax.distributed.initialize()

        cpus = jax.devices("cpu")
        assert (cpus, jax.process_count("cpu")) == (jax.local_devices(backend="cpu"), 1)
        with pytest.raises(ValueError, match="enough local CPU devices.*initialize"):
            colocated_python.colocated_cpu_devices(jax.devices())
        there = jax.device_put(jnp.arange(3), cpus[0])
        back = jax.jit(lambda y: jax.pure_callback(np.negative, y, y))(
            jax.device_put(there, jax.local_devices()[1])
        )
        jax.distributed.shutdown()
        print(multihost_utils.process_allgather(np.int32(host)), x.sum(), back)

        jax.extend.backend.clear_backends()
        jax.distributed.initialize()
        print(jax.process_count("cpu"), spread(np.arange(8), over()).sum())
    """
    prelude = "import jax.extend\n" + jobs.PRELUDE
    result = jobs.run(jobs.script(tmp_path, code, prelude), tmp_path / "saved")
    assert result.returncode == 0, result.stderr
    for host in range(2):
        assert lines_of(host, result.stdout) == ["[0 1] 2016.0 [ 0 -1 -2]", "2 28"]


def test_without_posing_jax_distributed_is_started_for_the_script(tmp_path):
    code = 'print(jax.distributed.is_initialized(), jax.process_count("cpu"))'
    result = jobs.run("--no-pose-as-tpu", jobs.script(tmp_path, code))
    assert lines_of(1, result.stdout) == ["True 2"], result.stderr


def test_all_hosts_are_told_if_only_some_call_initialize(tmp_path):
    code = """
        import contextlib, os, jax
        with contextlib.suppress(FileExistsError):
            os.mkdir(__file__ + ".first")
            jax.distributed.initialize()
        jax.devices()
    """
    result = jobs.run(jobs.script(tmp_path, code, prelude=""))
    assert result.returncode == 1
    assert "disagree on the call of jax.distributed.initialize()" in result.stderr


def test_connecting_prints_nothing_and_loses_nothing_that_the_script_prints(tmp_path):
    code = """
        import ctypes, threading
        from pocketpod.executors import gloo_logging
        count = lambda: [print(i) or time.sleep(0.004) for i in range(200)]
        counter = threading.Thread(target=count)
        counter.start()
        x.sum().block_until_ready()
        counter.join()
        for text in (b"from C", b"7"):
            with gloo_logging.dropped():
                ctypes.CDLL(None).puts(text)
        ctypes.CDLL(None).puts(b"after")
    """
    result = jobs.run(jobs.script(tmp_path, code), pod="v5e:4x4")
    for host in range(2):
        assert lines_of(host, result.stdout) == [*map(str, range(200)), "from C", "7", "after"]


def test_a_host_that_exits_first_still_delivers_what_it_has_started(tmp_path):
    code = f"""{AFTER_HOST_0}
        total, moved = x.sum(), jax.device_put(spread(np.arange(4), over(0)), over(1))
        if host == 1:
            print(total, moved)
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert (result.returncode, result.stdout) == (0, "[host 1] 2016.0 [0 1 2 3]\n")


def test_a_failed_effect_that_was_caught_does_not_keep_a_host_from_leaving(tmp_path):
    code = f"""
        try:
            jax.jit(lambda: jax.debug.callback(lambda: 1 / host))()
            jax.effects_barrier()
        except jax.errors.JaxRuntimeError:
            print("caught")
        {AFTER_HOST_0}
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert (result.returncode, result.stdout) == (0, "[host 0] caught\n")


def test_a_killed_job_resumes_and_its_checkpoint_restores_on_another_topology(tmp_path):
    code = """
        import orbax.checkpoint as ocp
        step = jax.jit(lambda x: x / 2 + jnp.roll(x, 5) / 4 + 1, out_shardings=over())
        with ocp.CheckpointManager(sys.argv[1]) as manager:
            done = manager.latest_step() or 0
            if done:
                x = manager.restore(done, args=ocp.args.StandardRestore({"x": x}))["x"]
            print("from", done)
            for i in range(done + 1, 41):
                x = step(x)
                if i % 20 == 0:
                    manager.save(i, args=ocp.args.StandardSave({"x": x}))
                    manager.wait_until_finished()
        print("loss", (x * x).mean())
    """
    unbroken = np.arange(64, dtype=np.float32)
    for _ in range(40):
        unbroken = unbroken / 2 + np.roll(unbroken, 5) / 4 + 1
    flags = ("--fail-host", "1@39", "--restarts", 1)
    result = jobs.run(*flags, jobs.script(tmp_path, code, jobs.INITIALIZED), tmp_path / "saved")
    assert result.returncode == 0, result.stderr
    assert (
        "host 1 was killed, by --fail-host 1@39\npocketpod: starting the job again" in result.stderr
    )
    first, second, loss = lines_of(0, result.stdout)
    assert (first, second) == ("from 0", "from 20")
    assert float(loss.split()[1]) == pytest.approx((unbroken * unbroken).mean(), rel=1e-6)

    restore = """
        import sys, jax, numpy as np, orbax.checkpoint as ocp
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "x"), jax.P("x"))
        x = jax.ShapeDtypeStruct((64,), "f", sharding=sharding)
        wanted = ocp.args.StandardRestore({"x": x})
        with ocp.CheckpointManager(sys.argv[1]) as manager:
            x = manager.restore(40, args=wanted)["x"]
        print(x.sharding == sharding, *np.asarray(x))
    """
    restored = support.python(
        jobs.script(tmp_path, restore, ""), tmp_path / "saved", POCKETPOD_TOPOLOGY="v4:2x2x4"
    )
    as_wanted, *values = restored.stdout.split()
    assert as_wanted == "True"
    np.testing.assert_allclose(np.array(values, float), unbroken, rtol=1e-6)
