"""A job that cannot go on ends, and says why. benchmarks/hosts.py measures how soon."""

import re

import pytest

from tests import jobs
from tests.jobs import lines_of


def failure_of(folder, code, *flags, prelude=jobs.PRELUDE, **options):
    result = jobs.run(*flags, jobs.script(folder, code, prelude), **options)
    assert result.returncode != 0, result.stdout
    return result


def at(line):
    return rf"\S*job\.py:{jobs.PRELUDE_LINES + line}\b"


def test_hosts_that_take_different_branches_are_named_with_their_programs(tmp_path):
    code = """
        def train(x):
            return x.sum()
        def evaluate(x):
            return x.max()
        if host == 2:
            y = jax.jit(evaluate)(x)
        else:
            y = jax.jit(train)(x)
        print(y)
    """
    result = failure_of(tmp_path, code, pod="v5e:4x4", hosts=4)
    assert result.stdout == ""
    verdict = result.stderr[result.stderr.rindex("The hosts are about to run different") :]
    assert re.search(rf"host 2: jit_evaluate, traced at {at(4)}, called at {at(6)}", verdict)
    # On a busy machine, some of the others may be too late to be named.
    assert re.search(rf"hosts? [013, ]+: jit_train, traced at {at(2)}, called at {at(8)}", verdict)


def test_a_constant_that_differs_fails_the_job_although_nobody_reads_the_result(tmp_path):
    result = failure_of(tmp_path, "jax.jit(lambda x: x.sum() + host)(x)")
    assert "They come from the same lines, so a constant" in result.stderr


def test_hosts_may_differ_in_their_dumps_but_not_in_other_compiler_options(tmp_path):
    code = f"""
        def total(**options):
            print(jax.jit(lambda x: x.sum(), compiler_options=options)(x), flush=True)
        total(xla_dump_to=f"{tmp_path}/{{host}}")
        total(**({{"xla_dump_to": "{tmp_path}/0", "xla_dump_hlo_as_proto": True}}, {{}})[host])
        total(xla_cpu_enable_fast_min_max=bool(host))
    """
    result = failure_of(tmp_path, code)
    assert lines_of(0, result.stdout) == lines_of(1, result.stdout) == ["2016.0"] * 2
    assert "The hosts are about to run different programs" in result.stderr
    assert all(any((tmp_path / host).iterdir()) for host in "01")


@pytest.mark.parametrize(
    ("fault", "code", "first", "verdict"),
    [
        ("raise ValueError('bad shard')", 1, "Traceback", "raised ValueError: bad shard"),
        ("raise SystemExit(3)", 3, None, "exited with code 3"),
        ("import ctypes; ctypes.string_at(0)", 139, "Fatal Python error", "died of signal 11"),
    ],
)
def test_a_host_that_fails_ends_the_job_and_speaks_first(tmp_path, fault, code, first, verdict):
    script = f"""
        import resource, threading
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        threading.Thread(target=time.sleep, args=(600,)).start()
        x.sum().block_until_ready()
        try:
            if host == 1:
                time.sleep(0.5)
                {fault}
            print(x.sum())
        finally:
            jax.distributed.shutdown()
    """
    result = failure_of(tmp_path, script)
    assert (result.returncode, result.stdout) == (code, "")
    lines = result.stderr.splitlines()
    assert lines[-1].startswith(f"pocketpod: host 1 {verdict}")
    assert lines[0].startswith(f"[host 1] {first}") if first else len(lines) == 1
    if first == "Traceback":
        assert "job.py" in lines[1]


@pytest.mark.parametrize(
    ("wait", "what"),
    [
        ("x.sum()", "jit__reduce_sum"),
        ("jax.device_put(spread(x0, over(0)), over(1))", "a device_put"),
    ],
)
def test_a_host_that_has_exited_is_not_waited_for(tmp_path, wait, what):
    result = failure_of(tmp_path, f"x0 = np.arange(4)\nif host == 1:\n    print({wait})")
    assert f"Host 0 has exited, and host 1 is waiting for it in {what}" in result.stderr


def test_a_host_that_exits_before_it_joins_is_not_waited_for(tmp_path):
    code = """
        import sys
        from pocketpod.hosts.control_channel import CONTROL_CHANNEL
        if CONTROL_CHANNEL.worker.index == 1:
            sys.exit()
        import jax
        jax.devices()
    """
    result = failure_of(tmp_path, code, prelude="")
    assert "Host 1 has exited, and host 0 is waiting for it in the start of" in result.stderr


def test_a_program_that_is_too_big_is_refused_alike_on_hosts_that_run_it_or_not(tmp_path):
    code = """
        on_one_host = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P())
        for sharding in (x.sharding, on_one_host):
            try:
                jax.jit(lambda: jnp.ones((8192, 1024)), out_shardings=sharding).lower().compile()
            except jax.errors.JaxRuntimeError as error:
                print(str(error).partition("Used ")[2].split()[0])
        print(x.sum())
    """
    result = jobs.run("--hbm=3MiB", jobs.script(tmp_path, code))
    assert result.returncode == 0, result.stderr
    expected = ["4.00M", "32.00M", "2016.0"]
    assert [jobs.lines_of(host, result.stdout) for host in (0, 1)] == [expected] * 2


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
def test_a_call_that_one_host_has_no_room_for_fails_on_both_and_leaves_them_in_step(tmp_path, mode):
    code = """
        scaled = jax.jit(lambda x, factor: jnp.full((512, 1024), x.sum() * factor))
        ballast = jnp.zeros(2**19 * host)
        try:
            scaled(x, 1.0).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print("needs about 4.0 MiB" in str(error))
        del ballast
        print(np.asarray(scaled(x, 10.0))[0, 0])
    """
    result = jobs.run("--hbm=3MiB", f"--mode={mode}", jobs.script(tmp_path, code))
    assert result.returncode == 0, result.stderr
    assert [jobs.lines_of(host, result.stdout) for host in (0, 1)] == [["True", "20160.0"]] * 2
