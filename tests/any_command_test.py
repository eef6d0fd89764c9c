"""`pocketpod run` with commands that are more than a script's name."""

import json
import os
import signal
import sys
import textwrap
import zipfile

import pytest

from pocketpod import SettingError, cli, config
from pocketpod.launch import command
from pocketpod.report import document
from tests import jobs, support

PYTHON = sys.executable
# It compiles one function ten times, which is a finding.
RECOMPILING = "import jax\nfor n in range(10): jax.jit(lambda y: y + n)(1.0)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    path.chmod(mode)
    return path


def start(*words, **variables):
    return support.start("-m", "pocketpod", "run", *words, JAX_PLATFORMS=None, **variables)


def run(*words, **variables):
    return support.finish(start(*words, **variables))


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("name", "text", "mode"),
    [
        ("train.py", "#!/usr/bin/python2\n", 0o755),
        ("train", "#!/usr/bin/env python3\n", 0o755),
        ("true", "print(1)", 0o644),
        ("app/__main__.py", "", 0o644),
    ],
)
def test_a_python_script_runs_in_our_python_whatever_else_it_could_be(folder, name, text, mode):
    write(folder / name, text, mode)
    name = name.partition("/")[0]
    assert command.parse([name, "-x"]).argv == [PYTHON, "--", name, "-x"]


def test_an_archive_standard_input_and_a_pipe_are_scripts_too(folder):
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", "")
    os.mkfifo("pipe")
    for name in ("app.zip", "-", "pipe"):
        assert command.parse(["--", name]).argv == [PYTHON, "--", name]


def test_a_console_script_runs_in_the_python_of_its_environment(folder, monkeypatch):
    python = write(folder / "bin/python3", "")
    tool = write(folder / "bin/tool", f"#!{python} -E\n")
    (folder / "tool").mkdir()
    monkeypatch.setenv("PATH", str(folder / "bin"))
    for name in ("tool", str(tool)):
        assert command.parse([name]).argv == [str(python), "-E", str(tool)]


@pytest.mark.parametrize(
    ("line", "options", "kind", "arguments"),
    [
        ("-u train.py -m x", "-u", "--", "train.py -m x"),
        (
            "-W ignore -Xdev -X importtime -um pkg -c",
            "-W ignore -Xdev -X importtime -u",
            "-m",
            "pkg -c",
        ),
        ("-mpkg a", "", "-m", "pkg a"),
        ("-O -c pass a", "-O", "-c", "pass a"),
        ("-- -odd.py", "", "--", "-odd.py"),
    ],
)
def test_pythons_options_are_told_from_its_program(line, options, kind, arguments):
    expected = command.PythonProgram([PYTHON, *options.split()], kind, arguments.split())
    assert command.parse([PYTHON, *line.split()]).python == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.py", "no script or command 'trian.py'. Did you mean 'train.py'?"),
        ("pkg.module", "Put -m before"),
        ("A=1", "Set variables before"),
        ("sh launch.sh", "Leave out the quotes"),
        ("plain.sh", "not executable"),
        ("./windows.sh", "Windows line endings"),
        ("./through_env.sh", "Windows line endings"),
        ("train.py --lr 1", "Leave out the quotes"),
        ("json", "Put -m before"),
        ("source", "no script or command 'source'.$"),
        ("pytohn3", "Did you mean 'python3'"),
        ("v5e-16", "Did you mean '--topology v5e-16'"),
        ("dry", "Did you mean '--mode dry'"),
        ("recompile", "Did you mean '--fail-on recompile'"),
        ("\N{EM DASH}topology", "two hyphens"),
        ("train.ipynb", "Put `jupyter execute` before it"),
        ("empty", "without a __main__.py"),
    ],
)
def test_a_command_that_cannot_start_is_refused_with_the_cause(folder, name, message):
    write(folder / "train.py", "")
    write(folder / "plain.sh", "#!/bin/sh\n", 0o644)
    write(folder / "windows.sh", "#!/bin/sh\r\n")
    write(folder / "through_env.sh", "#!/usr/bin/env sh\r\n")
    write(folder / "train.ipynb", "{}")
    (folder / "empty").mkdir()
    with pytest.raises(SettingError, match=message):
        command.parse([name])


def test_a_shell_scripts_pythons_are_one_run_without_their_own_subprocesses(folder):
    code = """
        import subprocess, sys, jax
        step = jax.jit(lambda x: x * 2)
        for _ in range(int(sys.argv[1])): step(1.0)
        if sys.argv[2:]:
            subprocess.run([sys.executable, "-c", "import jax; jax.numpy.cos(1.0)"], check=True)
            for n in range(10): jax.jit(lambda y: y + n)(1.0)
    """
    write(folder / "train.py", code)
    lines = f"POCKETPOD_REPORT=own {PYTHON} train.py 20 & {PYTHON} train.py 30 more; wait"
    write(folder / "launch.sh", lines)
    result = run("--report=out", "--fail-on=recompile", "launch.sh", "a b")
    report = report_in(folder / "out")
    assert (result.returncode, report["outcome"]) == (3, "finished"), result.stderr
    assert result.stderr.count("pocketpod: Fits on v5e:2x4 (the default topology), with 1") == 1
    assert report["command"] == ["launch.sh", "a b"]
    assert sorted(each["calls"] for each in report["programs"]) == [1] * 10 + [50]
    assert [each["calls"] for each in report_in(folder / "own")["programs"]] == [20]


def test_separate_pods_are_reported_as_the_one_that_is_fullest():
    def report(hbm, peak):
        curve = {"bytes": [peak], "calls_per_sample": 1}
        return document.empty(config.Settings(hbm=hbm), []) | {"peak_hbm_bytes": peak, "hbm": curve}

    whole = document.concatenate([report(1000, 500), report(100, 10), report(100, 90)])
    assert (whole["hbm_limit_bytes"], whole["peak_hbm_bytes"]) == (100, 90)
    assert whole["hbm"]["bytes"] == [10, 90]


def test_pytests_marked_tests_report_to_the_run_and_an_xfail_does_not_fail_it(folder):
    tests = f"""
        import pytest
        @pytest.mark.pocketpod("v5e-4")
        def test_marked(): exec({RECOMPILING!r}, {{}})
        @pytest.mark.xfail
        def test_last():
            import jax
            assert jax.device_count() == 0
    """
    write(folder / "test_it.py", tests)
    result = run("--fail-on=recompile", PYTHON, "-m", "pytest", PYTEST_ADDOPTS=None)
    assert (result.returncode, "1 passed, 1 xfailed" in result.stdout) == (3, True), result.stderr
    assert result.stderr.startswith("pocketpod: Fits on ")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sh", "-c", f"{PYTHON} -S -c pass"], "needs pocketpod installed"),
        ([PYTHON, "-c", "pass"], "used no device"),
        (["--hosts=2", PYTHON, "-c", "pass"], "used no device"),
    ],
)
def test_fail_on_does_not_pass_a_run_that_never_used_the_pod(words, cause):
    result = run("--topology=v5e-16", *words, POCKETPOD_FAIL_ON="all", POCKETPOD_QUIET="1")
    assert result.returncode == 1
    assert result.stderr.startswith("pocketpod: POCKETPOD_FAIL_ON fails this run as unchecked")
    assert cause in result.stderr


def test_a_program_keeps_its_exit_code_and_gets_no_ignored_signal_from_python():
    result = run("-q", "sh", "-c", "yes | head -1; exit 7")
    assert (result.returncode, result.stdout, result.stderr) == (7, "y\n", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_python_below_a_shell(folder, number):
    code = f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print(flush=True)
        print(signal.sigtimedwait([{number}], 60).si_signo)
    """
    process = start("sh", "-c", f"{PYTHON} {write(folder / 'wait.py', code)}; exit 9")
    process.stdout.readline()
    process.send_signal(number)
    result = support.finish(process)
    is_ignored = signal.getsignal(number) == signal.SIG_IGN  # SIGINT is, in a background job.
    assert (result.stdout, result.returncode) == (f"{number}\n", 9 if is_ignored else -number)


def test_a_dry_run_guards_files_from_a_shell(folder):
    kept = write(folder / "kept", "real")
    result = run("--mode=dry", "sh", "-c", "echo 1 > new; echo 2 > new; echo 3 > kept || rm kept")
    assert result.returncode != 0
    assert (kept.read_text(), (folder / "new").read_text()) == ("real", "2\n")


def test_hosts_come_from_a_variable_that_they_do_not_inherit_and_keep_pythons_options():
    code = "import os, sys; print(sys.argv, __debug__, 'POCKETPOD_HOSTS' in os.environ)"
    result = run("--topology=v5e-16", PYTHON, "-O", "-c", code, "x", POCKETPOD_HOSTS="2")
    for host in (0, 1):
        assert jobs.lines_of(host, result.stdout) == ["['-c', 'x'] False False"]


def test_hosts_cannot_share_standard_input(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--topology=v5e-16", "--hosts=2", PYTHON, "-u"])
    assert "standard input" in capsys.readouterr().err


def test_each_host_runs_a_shell_script_whose_python_joins_the_job(folder):
    code = """
        print(jax.process_count(), x.sum())
        if host == 1: raise ValueError("Mine.")
        x.max().block_until_ready()
    """
    write(
        folder / "launch",
        f"#!/bin/sh\nexport JAX_PLATFORMS=tpu\npython {jobs.script(folder, code)}",
    )
    result = jobs.run("--report=out", "./launch", PATH=os.defpath)
    assert jobs.lines_of(1, result.stdout) == ["2 2016.0"], result.stderr
    assert result.returncode == 1
    assert result.stderr.endswith("pocketpod: host 1 raised ValueError: Mine.\n")
    assert report_in(folder / "out")["reported_by"] == [0, 1]


def test_the_first_python_that_a_tool_starts_is_the_host_and_a_second_is_refused(folder):
    tool = f"#!{PYTHON}\nimport subprocess, sys\nfor _ in range(2): subprocess.run(sys.argv[1:])"
    write(folder / "bin/tool", tool)
    code = "import jax; print(jax.process_count())"
    result = jobs.run("tool", PYTHON, "-c", code, PATH=f"{folder}/bin:{os.defpath}")
    assert (result.returncode, jobs.lines_of(1, result.stdout)) == (2, ["2"]), result.stderr
    assert "started a second Python that uses the pod" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("ending", "outcome", "code"),
    [
        ("os.kill(os.getpid(), 9)", "unfinished", 1),
        ("raise SystemExit(5)", "failed", 0),
        (
            "os.execv(sys.executable, [sys.executable, '-c', 'import jax; jax.devices()'])",
            "finished",
            0,
        ),
    ],
)
def test_a_pipe_does_not_hide_how_a_python_has_ended(folder, ending, outcome, code):
    write(folder / "train.py", f"import os, sys, jax\njax.numpy.cos(1.0)\n{ending}")
    result = run("--report=out", "--fail-on=recompile", "sh", "-c", f"{PYTHON} train.py | cat")
    assert (report_in(folder / "out")["outcome"], result.returncode) == (outcome, code)
    assert ("was killed" in result.stderr) == (outcome == "unfinished")


def test_a_failed_test_fails_the_report_of_a_pytest_without_a_launcher(folder):
    write(folder / "test_it.py", "import jax\ndef test(): assert not jax.devices()")
    support.python("-m", "pytest", POCKETPOD_REPORT="out", PYTEST_ADDOPTS=None)
    assert report_in(folder / "out")["outcome"] == "failed"


@pytest.mark.parametrize(
    "choice", [{"JAX_PLATFORM_NAME": "cpu"}, {"JAX_PLATFORMS": "cpu,pocketpod"}]
)
def test_the_variable_does_not_pass_a_run_that_another_platform_has_taken(choice):
    variables = choice | {"POCKETPOD_FAIL_ON": "all"}
    result = support.python("-c", "import jax; jax.numpy.cos(1.0)", **variables)
    assert (result.returncode, "as unchecked" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run --dry x.py", "'--mode dry'"),
        ("run -u x.py", "put python"),
        ("run --tpu v5e-16 x.py", "Did you mean '--topology'"),
        ("plan --accelerator-type=v5e-16 x.py", "Did you mean '--topology'"),
        ("run --real-time true x.py", "Write only --real-time or --no-real-time."),
        ("run --pose-as-tpu=0 x.py", "Write only --pose-as-tpu or --no-pose-as-tpu."),
        ("plan --json False x.py", "--json takes no value"),
        ("run --verbose x.py", "See pocketpod run --help"),
        ("run --fail-on x.py", "There is no finding 'x.py'"),
        ("help run", "Did you mean '--help'"),
    ],
)
def test_flags_that_people_guess_get_the_right_words(line, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("line", ["-q true", "-q -- true x", "-m true x", "x.py --quiet true x"])
def test_a_program_may_have_the_name_of_a_switchs_value(line):
    assert "true" in cli._parser().parse_args(["run", *line.split()]).program
