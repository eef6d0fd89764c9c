"""A job that waits for one of its hosts says so, wherever that host has stopped."""

import re
import textwrap

import pytest

from tests import jobs, support
from tests.jobs import lines_of

POD = "v5e:1x1 --slices 2 --quiet"
# Each host calls `ready` once it has compiled. On a busy machine the hosts get there so far apart
# that a short limit would take it for a stall, so the launcher looks for stalls only from then on.
PRELUDE = jobs.PRELUDE + 'ready = lambda: open(f"ready-{host}", "w").close()\n'
# The limit is 1 s in place of 3 s, and the thresholds for idleness shrink in proportion.
PRELUDE += "from pocketpod.hosts import watchdog; watchdog._BURST_CPU_SECONDS /= 3\n"
QUICK_LAUNCHER = """
    import pathlib, time
    from pocketpod.launch import stalls
    stalls._MIN_IDLE_SECONDS /= 3
    find, found = stalls.find, []
    def find_once_ready(hosts, now, seconds):
        ages = [time.time() - file.stat().st_mtime for file in pathlib.Path().glob("ready-*")]
        stall = find(hosts, now, seconds) if len(ages) == 2 and min(ages) >= seconds else None
        found.append(stall and stall.missing)
        if found.count({1}) == 3:
            pathlib.Path("found-three-times").touch()
        return stall
    stalls.find = find_once_ready
"""
SPINNING = """
    @jax.jit
    @jax.shard_map(mesh=over().mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def step(spins):
        own = spins * jax.lax.axis_index("x")
        return jax.lax.psum(jax.lax.while_loop(lambda y: y > 0, jnp.abs, own), "x")
    step(0.0).block_until_ready()
    ready()
"""


def run(folder, code, *flags, launcher=QUICK_LAUNCHER):
    """Runs `code` on two hosts in `folder`. The launcher's process runs `launcher` first."""
    start = f"if True:{launcher}\nfrom pocketpod import cli; cli.main()"
    command = ("-c", start, "run", "--topology", *POD.split(), "--hosts", 2, *flags)
    script = jobs.script(folder, code, PRELUDE)
    return support.python(*command, script, cwd=folder, JAX_PLATFORMS=None)


def test_the_timeout_bounds_a_wait_and_shows_where_the_missing_host_is(tmp_path):
    code = """
        def load_batch():
            time.sleep(600)
        x.sum().block_until_ready()
        ready()
        if host == 1:
            load_batch()
        print(x.sum())
    """
    result, line = run(tmp_path, code, "--timeout", "1s"), PRELUDE.count("\n") + 7
    assert result.returncode == 124
    assert re.fullmatch(
        r"pocketpod: host 1 is missing after \d s\.\n"
        rf"  host 0 waits for host 1 in jit__reduce_sum.* called at \S*job.py:{line}\n"
        r"Host 1 is at \(most recent call last\):\n"
        r"  File .*, in <module>\n    load_batch\(\)\n"
        r"  File .*, in load_batch\n    time.sleep\(600\)\n"
        r"pocketpod: gave up on host 1, at --timeout 1\n",
        result.stderr,
    ), result.stderr


@pytest.mark.parametrize(("mode", "stopped"), [("spmd", 1), ("fold", 1), ("fold", 0)])
def test_a_host_that_is_stopped_in_the_middle_of_a_program_is_named(tmp_path, mode, stopped):
    code = f"""
    pending = step(1.0)
    if host == {stopped}:
        from pocketpod import plugin
        while not plugin.active().membership.job.sequencer.running():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
    while not pending.is_ready():
        pass
    """
    result = run(tmp_path, SPINNING + code, "--timeout", "1", "--mode", mode)
    assert result.returncode == 124
    assert f"host {1 - stopped} waits for host {stopped} in jit_step" in result.stderr
    assert f"Host {stopped} has been stopped" in result.stderr


def test_a_host_that_never_reaches_a_collective_is_named_although_a_loader_is_busy(tmp_path):
    code = """
    import threading
    def load():
        while True:
            sum(range(10**5)), time.sleep(0.005)
    threading.Thread(target=load, daemon=True).start()
    step(1.0).block_until_ready()
    """
    result = run(tmp_path, SPINNING + code, "--timeout", "1")
    assert result.returncode == 124
    assert "host 0 waits for host 1 in jit_step" in result.stderr
    assert result.stderr.endswith("gave up on host 1, at --timeout 1\n")


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_hosts_that_work_for_longer_than_the_timeout_are_left_alone(tmp_path, mode):
    code = """
        import threading
        forever = jax.jit(lambda x: jax.lax.while_loop(lambda y: y.sum() > 0, jnp.abs, x))
        forever(-x).block_until_ready()
        ready()
        threading.Timer(4.5, os._exit, [7]).start()
        forever(x).block_until_ready()
    """
    # On a busy machine, a host that is at work can look idle for a whole second.
    assert run(tmp_path, code, "--timeout", "3", "--mode", mode).returncode == 7


def test_a_leader_that_compiles_for_longer_than_the_timeout_is_left_alone(tmp_path):
    code = """
        from pocketpod.executors import fold
        x.sum().block_until_ready()
        ready()
        if host == 0:
            time.sleep(0.5)  # Host 1 partitions the program, and then waits at its launch.
            compile_program = fold.compile_program
            fold.compile_program = lambda request: time.sleep(5) or compile_program(request)
        print(x.max())
    """
    result = run(tmp_path, code, "--timeout=3", "--mode=fold")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_host_that_exits_slowly_after_a_wait_is_left_alone(tmp_path):
    code = """
        from pocketpod import plugin
        x.sum().block_until_ready()
        ready()
        if host == 0:
            time.sleep(0.8)  # Host 1 waits for it at exit.
        else:
            job = plugin.active().membership.job
            leave = job.leave
            job.leave = lambda: leave() or time.sleep(4)
    """
    result = run(tmp_path, code, "--timeout=3")
    assert (result.returncode, result.stderr) == (0, "")


def test_without_a_launcher_the_waiting_host_speaks_up_itself(tmp_path):
    joining = (
        "from pocketpod.hosts import control_channel as c; c.NOTICE_SECONDS = 1\n"
        "import jax, sys; jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))\n"
    )
    code = SPINNING + "    print(file=sys.stderr, flush=True); step(1.0).block_until_ready()"
    script, address = (
        jobs.script(tmp_path, code, joining + PRELUDE),
        f"127.0.0.1:{support.free_port()}",
    )
    pod = {"POCKETPOD_TOPOLOGY": "v5e:1x1", "POCKETPOD_SLICES": "2"}
    hosts = [support.start(script, address, i, cwd=tmp_path, **pod) for i in (0, 1)]
    try:
        while hosts[0].stderr.readline().strip():
            pass
        assert "host 0 has waited for host 1 for 1 s, in jit_step" in hosts[0].stderr.readline()
    finally:
        for host in hosts:
            host.kill()
            support.finish(host)


LATE = {
    "between programs": "x.sum().block_until_ready()\nnap()\nprint(x.sum())",
    "inside one": """
        def load(x):
            nap()
            return x
        @jax.shard_map(mesh=over().mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False)
        def step(x):
            return jax.lax.psum(jax.pure_callback(load, x, x).sum(), "x")
        print(jax.jit(step)(x))
    """,
}


@pytest.mark.parametrize("where", LATE)
@pytest.mark.parametrize(
    ("notice", "nap"),
    [
        (1, "while host and not os.path.exists('found-three-times'): time.sleep(0.01)"),
        # Gloo alone gives up after 30 s.
        pytest.param(30, "time.sleep(62 * host)", marks=pytest.mark.long),
    ],
    ids=["quick", "long"],
)
def test_a_host_that_is_late_is_pointed_out_and_waited_for(tmp_path, where, notice, nap):
    code = f"def nap():\n    ready()\n    {nap}\n{textwrap.dedent(LATE[where])}"
    sooner = f"\n    from pocketpod.hosts import control_channel as c; c.NOTICE_SECONDS = {notice}"
    result = run(tmp_path, code, launcher=sooner + QUICK_LAUNCHER if notice < 30 else " pass")
    assert result.returncode == 0, result.stderr
    assert lines_of(0, result.stdout) == lines_of(1, result.stdout) == ["2016.0"]
    (seconds,) = re.findall(r"pocketpod: host 1 is missing after (\d+) s", result.stderr)
    assert notice <= int(seconds) < notice + 10
    assert nap in result.stderr
