"""`pocketpod run` behaves as if it were the script's process, although it is the parent."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests import jobs, support

# This script prints each signal that it gets. SIGRTMAX ends it, and shows that no more are pending.
LISTENER = """
    import os, signal, sys
    heard = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN]
    signal.pthread_sigmask(signal.SIG_BLOCK, [*heard, signal.SIGRTMAX])
    print(os.getpid(), flush=True)
    while (number := signal.sigwait([*heard, signal.SIGRTMAX])) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""


@contextlib.contextmanager
def running(folder, code=LISTENER, wrapper=(), **options):
    command = [*wrapper, sys.executable, "-m", "pocketpod", "run", jobs.script(folder, code, "")]
    options = {"process_group": 0, "stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(command, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def rest_of(launcher):
    launcher.send_signal(signal.SIGRTMAX)
    return launcher.communicate(timeout=support.TIMEOUT_SECONDS)[0], launcher.returncode


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whether_it_is_for_the_process_or_its_group(tmp_path, send):
    with running(tmp_path) as launcher:
        launcher.stdout.readline()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN):
            send(launcher.pid, number)
            assert int(launcher.stdout.readline()) == number
        assert rest_of(launcher) == ("", 0)


@pytest.mark.parametrize("pattern", ["job.py", "pocketpod", "python"])
def test_a_signal_arrives_once_when_it_is_sent_by_name_as_with_pkill(tmp_path, pattern):
    with running(tmp_path) as launcher:
        launcher.stdout.readline()
        parent = psutil.Process(launcher.pid)
        for process in [p for p in (parent, *parent.children()) if pattern in str(p.cmdline())]:
            process.send_signal(signal.SIGRTMIN)
        assert int(launcher.stdout.readline()) == signal.SIGRTMIN
        assert rest_of(launcher) == ("", 0)


def test_a_signal_for_the_group_follows_a_script_that_has_left_it(tmp_path):
    with running(tmp_path, "\n    import os; os.setsid()" + LISTENER) as launcher:
        launcher.stdout.readline()
        os.killpg(launcher.pid, signal.SIGTERM)
        assert int(launcher.stdout.readline()) == signal.SIGTERM


def test_the_script_has_the_terminal_and_gets_one_ctrl_c(tmp_path):
    ours, theirs = pty.openpty()
    code = "\n    print(input(), open('/dev/tty').isatty(), flush=True)" + LISTENER
    with running(
        tmp_path, code, ["setsid", "--ctty"], process_group=None, stdin=theirs
    ) as launcher:
        output = launcher.stdout
        os.close(theirs)
        os.write(ours, b"typed\n")
        assert output.readline() == "typed True\n"
        output.readline()
        os.write(ours, b"\x03")
        assert int(output.readline()) == signal.SIGINT
        os.close(ours)
        assert int(output.readline()) == signal.SIGHUP
        assert rest_of(launcher) == ("", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_it_stops_and_goes_on_with_the_script(tmp_path, send):
    with running(tmp_path) as launcher:
        script = int(launcher.stdout.readline())
        send(launcher.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(launcher.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert support.state_of(script) == "T"
        send(launcher.pid, signal.SIGCONT)
        assert rest_of(launcher) == ("", 0)


def test_it_dies_of_the_signal_that_the_script_died_of(tmp_path):
    with running(tmp_path) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGUSR2)
        assert launcher.wait(support.TIMEOUT_SECONDS) == -signal.SIGUSR2


def test_killing_it_kills_the_script_and_leaves_no_files(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with running(tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as launcher:
        script = int(launcher.stdout.readline())
        assert any(scratch.iterdir())
        launcher.kill()
        support.wait_until(
            lambda: support.state_of(script) in ("", "Z") and not any(scratch.iterdir())
        )


def test_the_script_inherits_descriptors_and_ignored_signals(tmp_path):
    code = """
        import os, signal
        print(os.read({}, 9), signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(0, []))
    """
    reading, writing = os.pipe()
    os.write(writing, b"data")
    with running(
        tmp_path, code.format(reading), ["nohup"], pass_fds=[reading], stdin=subprocess.DEVNULL
    ) as launcher:
        assert launcher.stdout.read() == "b'data' SIG_IGN set()\n"
    os.close(reading), os.close(writing)
