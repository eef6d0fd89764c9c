"""How `pocketpod run --hosts` starts and ends processes. Few of these scripts need JAX."""

import os
import signal

import pytest

from pocketpod import cli
from pocketpod.hosts.control_channel import Stage
from pocketpod.launch import stalls
from pocketpod.launch.stalls import HostState, Wait
from tests import jobs, support
from tests.jobs import lines_of

WITH_DESCENDANTS = """
    import os, subprocess, sys, time
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    print(os.getppid(), os.getpid(), subprocess.Popen(sleeper, start_new_session=True).pid)
    time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--hosts 3",
            "v5e:4x4 has 4 hosts, which 3 processes cannot share evenly. Take 1, 2 or 4.",
        ),
        ("--hosts 8 --slices 3", "Take 1, 2, 3, 4, 6 or 12."),
        ("--hosts all --slices 64", "at most 128 processes, and these are 256. Take a divisor"),
        ("--hosts 0", "a whole number from 1 on, or all"),
        ("--hosts 2 --fail-host 2@5", "a host from 0 to 1"),
        ("--hosts 2 --fail-host 1@0", "a program from 1 on"),
        ("--fail-host 0@1", "needs --hosts"),
        ("--hosts 2 --timeout soon", "such as 90, 90s, 5m or 1h"),
        ("--hosts 2 --timeout 0", "a time above zero"),
        ("--restarts=-1", "a whole number from 0 on"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--topology", "v5e:4x4", *flags.split(), __file__])
    assert message in capsys.readouterr().err


def test_a_script_runs_as_under_python_and_its_lines_carry_their_host(tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'found'")
    code = r"""
        import sys, sibling
        print(__name__, sibling.NAME, sys.argv[1:], "jax" in sys.modules)
        print("long", "x" * 200_000)
        sys.stderr.write("10%\r20%\r\n")
        sys.stdout.write("no newline")
    """
    result = jobs.run(jobs.script(tmp_path, code, ""), "--hosts", "a b", pod="v5e:8x8", hosts="all")
    assert result.returncode == 0
    assert result.stdout.count("[hosts 0-15] ") == 3
    for host in range(16):
        assert lines_of(host, result.stdout) == [
            "__main__ found ['--hosts', 'a b'] False",
            "long " + "x" * 200_000,
            "no newline",
        ]
        assert lines_of(host, result.stderr) == ["10%", "20%"]


def test_a_failed_job_is_started_again_as_often_as_it_may_be(tmp_path):
    result = jobs.run("--restarts=2", jobs.script(tmp_path, "print('try'); exit(7)", ""))
    assert result.returncode == 7
    assert lines_of(0, result.stdout) == ["try"] * 3


def test_a_hosts_child_is_no_host(tmp_path):
    code = """
        import subprocess
        subprocess.run([sys.executable, "-c", "import jax; print(jax.process_count())"], check=True)
        print(x.sum())
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert lines_of(1, result.stdout) == ["1", "2016.0"]


@pytest.mark.parametrize("ending", ["exit", "SIGINT", "SIGTERM", "SIGKILL", "SIGKILL inside"])
def test_no_process_outlives_the_launcher(tmp_path, ending):
    script = jobs.script(tmp_path, WITH_DESCENDANTS, "")
    launcher = jobs.start("--restarts=1", script, 0 if ending == "exit" else 600)
    started = [int(word) for _ in range(2) for word in launcher.stdout.readline().split()[2:]]
    number = 0 if ending == "exit" else signal.Signals[ending.split()[0]]
    os.kill(started[0] if ending.endswith("inside") else launcher.pid, number)
    assert support.finish(launcher).returncode == -number
    assert len(started) == 6
    support.wait_until(lambda: {*map(support.state_of, started)} <= {"", "Z"})


def waiting_for(*hosts, since=0):
    return HostState(Stage.DEVICES, wait=Wait(frozenset(hosts), "jit_step", since))


def test_the_missing_host_is_the_one_at_the_end_of_the_chain():
    hosts = [waiting_for(1), waiting_for(2, since=25), HostState(Stage.DEVICES)]
    assert stalls.find(hosts, now=29, seconds=30) is None
    stall = stalls.find(hosts, now=31, seconds=30)
    assert stall.text.splitlines() == [
        "host 2 is missing after 31 s.",
        "  host 0 waits for host 1 in jit_step",
        "  host 1 waits for host 2 in jit_step",
    ]


def test_hosts_that_wait_in_a_circle_are_all_shown():
    stall = stalls.find([waiting_for(1), waiting_for(2), waiting_for(0)], now=31, seconds=30)
    assert stall.missing == {0, 1, 2}
    assert stall.text.startswith("hosts 0, 1 and 2 have waited for each other")


def test_a_stopped_host_is_missing_whatever_it_said_last_and_however_busy_the_others_are():
    hosts = [waiting_for(1, 2, since=31), waiting_for(0, 2), waiting_for(0, 1, since=31)]
    hosts = [HostState(Stage.DEVICES, program=host.wait) for host in hosts]
    hosts[1].stopped_since = 0
    assert stalls.find(hosts, now=29, seconds=30) is None
    assert stalls.find(hosts, now=31, seconds=30).text.splitlines() == [
        "host 1 is missing after 31 s.",
        "  hosts 0 and 2 wait for host 1 in jit_step",
    ]


@pytest.mark.parametrize(
    ("idle", "seconds", "missing"), [(0.2, 3, {1}), (1.9, 1, {1}), (3, 3, {0, 1})]
)
def test_a_host_in_a_program_counts_as_waiting_only_once_it_has_been_idle(idle, seconds, missing):
    waits = waiting_for(1).wait, waiting_for(0, since=100 - idle).wait
    hosts = [HostState(Stage.DEVICES, program=wait) for wait in waits]
    assert stalls.find(hosts, now=100, seconds=seconds).missing == missing


def test_a_host_that_is_slow_to_start_is_missed_too():
    stall = stalls.find([HostState(Stage.INITIALIZE), HostState()], now=31, seconds=30)
    assert stall.text.endswith("host 0 waits for host 1 in the start of jax.distributed")
