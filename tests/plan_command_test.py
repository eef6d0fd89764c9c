"""`pocketpod plan` dry-runs a script for each candidate, and stops each run at its step."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

from pocketpod.planning import pool
from tests import support

TRAIN = """
import argparse, itertools, os, pathlib, time

import jax, jax.numpy as jnp

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--name", default="")
flags = parser.parse_args()
with open("starts", "a") as log:
    print(flags.name, flags.batch, file=log)
pathlib.Path("metrics.txt").write_text("Every candidate writes this file.")
if flags.name == "raises":
    raise ValueError("This one is broken.")
while flags.name == "waits" and os.path.exists("gate"):
    time.sleep(0.05)

mesh = jax.sharding.Mesh(jax.devices(), "data")
w = jnp.ones((8192, 8192), device=jax.NamedSharding(mesh, jax.P()))
x = jnp.ones((flags.batch * mesh.size << 15, 8192), device=jax.NamedSharding(mesh, jax.P("data")))

@jax.jit(donate_argnums=0)
def train_step(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

for step in itertools.count() if "STEPS" not in os.environ else range(3):
    print("step", step)
    w = train_step(w, x)
"""


def start(folder, *arguments, **variables):
    command = "-m", "pocketpod", "plan", *arguments
    return support.start(*command, cwd=folder, JAX_PLATFORMS=None, **variables)


def plan(folder, *arguments, **variables):
    return support.finish(start(folder, *arguments, **variables))


def candidates(folder, *arguments, **variables):
    result = plan(folder, "--json", *arguments, **variables)
    data = json.loads(result.stdout or pytest.fail(result.stderr))
    assert data["version"] == 1
    assert result.returncode == (0 if data["candidates"][0]["outcome"] == "fits" else 1)
    return data["candidates"]


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def with_script(folder, code):
    (folder / "train.py").write_text(code)
    return folder


SEARCH = "--topology", "v5e-4,v6e-8", "--largest", "batch=1..64", "--work", "batch*devices*32768"
SEARCH += "--price", "v5e=1,v6e=9", "--report", "out", "-m", "train", "--batch={batch}"


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = with_script(tmp_path_factory.mktemp("plan"), TRAIN)
    return folder, candidates(folder, *SEARCH)


def test_the_last_line_runs_the_winner_and_gives_the_same_figures(searched):
    folder, (best, _) = searched
    table = plan(folder, *SEARCH).stdout.splitlines()
    assert "The step is jit_train_step. To take another, pass --step." in table
    assert "The runs have written metrics.txt and 1 more file." in " ".join(table)
    command = shlex.split(table[-1])
    assert command == best["command"]
    batch = best["values"]["batch"]

    def run(*more):
        words = "-m", *command[:2], "--report", "again", *command[2:], *more
        support.python(
            *words, cwd=folder, JAX_PLATFORMS=None, STEPS="3", POCKETPOD_DRY_OVERWRITE="1"
        )
        return json.loads((folder / "again" / "report.json").read_text())

    report = run()
    (step,) = (each for each in report["programs"] if each["name"] == "jit_train_step")
    assert (report["outcome"], report["topology"], best["topology"]) == (
        "finished",
        "v6e:2x4",
        "v6e-8",
    )
    assert best["peak_hbm_bytes"] == report["peak_hbm_bytes"]
    assert best["expected_seconds"] == step["expected_seconds"]
    assert best["work_per_second"] == pytest.approx(batch * 8 * 32768 / step["expected_seconds"])
    assert run(f"--batch={batch + 1}")["out_of_memory"]


def test_a_search_takes_few_runs_and_each_stops_at_its_second_step(searched):
    folder, rows = searched
    assert [each["is_efficient"] for each in rows] == [True, True]
    for each in rows:
        assert len(each["tried"]) <= 4
        report = json.loads((folder / "out" / each["report"] / "report.json").read_text())
        calls = {program["name"]: program["calls"] for program in report["programs"]}
        assert (report["outcome"], calls["jit_train_step"]) == ("finished", 2)
        assert lines_of(folder / "out" / each["report"] / "output.txt")[-2:] == ["step 0", "step 1"]
        assert f'href="{each["report"]}/report.html"' in (folder / "out" / "plan.html").read_text()


def test_ctrl_c_keeps_what_is_done_and_a_second_plan_does_the_rest(tmp_path):
    with_script(tmp_path, TRAIN)
    (tmp_path / "gate").touch()
    arguments = "-j1", "--vary", "name=first,raises,waits", "--report", "out", "train.py"
    arguments += "--name", "{name}"
    process = start(tmp_path, *arguments)
    support.wait_until(lambda: "waits 1" in lines_of(tmp_path / "starts"))
    process.send_signal(signal.SIGINT)
    interrupted = support.finish(process)
    assert interrupted.returncode == -signal.SIGINT
    assert "interrupted, with 1 more to go" in interrupted.stdout
    assert "failed: ValueError: This one is broken. (at train.py:14)" in interrupted.stdout
    assert interrupted.stdout.endswith("train.py --name first\n")
    assert json.loads((tmp_path / "out" / "plan.json").read_text())["unfinished"] == 1

    (tmp_path / "gate").unlink()
    assert [each["outcome"] for each in candidates(tmp_path, *arguments)] == [
        "fits",
        "fits",
        "failed",
    ]
    assert lines_of(tmp_path / "starts") == ["first 1", *["raises 1", "waits 1"] * 2]


def test_a_result_is_not_used_again_once_an_input_has_changed(tmp_path):
    with_script(tmp_path, "import jax, helper\nopen('starts', 'a').write('.')\njax.numpy.ones(1)")
    helper, config = tmp_path / "helper.py", tmp_path / "base.yml"

    def starts(**variables):
        candidates(
            tmp_path, "--report", "out", "train.py", "--config=base.yml", "starts", **variables
        )
        return len((tmp_path / "starts").read_text())

    config.touch()
    helper.write_text("def (")
    (row,) = candidates(tmp_path, "--report", "out", "train.py", "--config=base.yml", "starts")
    assert row["cause"].startswith("SyntaxError: invalid syntax (at helper.py:1)")
    helper.write_text("")
    assert (starts(), starts()) == (1, 1)
    helper.write_text("# changed")
    assert starts() == 2
    config.write_text("changed: true")
    assert starts() == 3
    assert starts(LIBTPU_INIT_ARGS="--xla_tpu_enable_async_all_to_all=true") == 4


def test_a_script_behind_a_shell_is_run_again_once_it_or_a_file_that_it_read_changes(tmp_path):
    def peak():
        command = "sh", "-c", f"{shlex.quote(sys.executable)} train.py"
        return candidates(tmp_path, "--report", "out", *command)[0]["peak_hbm_bytes"]

    size = tmp_path / "size"
    size.write_text("1")
    code = "n = int(open('size').read())\nimport jax\njax.numpy.ones({} * n << 30, 'int8')"
    for factor in (1, 2):
        with_script(tmp_path, code.format(factor))
        assert peak() >> 30 == factor
    size.write_text("3")
    assert peak() >> 30 == 6
    size.unlink()
    assert peak() is None


def test_a_file_that_is_edited_during_a_run_or_appears_after_it_is_a_changed_input(tmp_path):
    code = """
import contextlib, jax, os
open("starts", "a").write(".")
size = int(open("size").read())
with contextlib.suppress(FileNotFoundError):
    size = int(open("override").read())
os.system("test -e edited || (touch edited; printf 0 >>size)")
jax.numpy.ones(size << 30, "int8")
"""
    (with_script(tmp_path, code) / "size").write_text("1")

    def peak():
        return candidates(tmp_path, "--report", "out", "train.py")[0]["peak_hbm_bytes"] >> 30

    assert [peak(), peak(), peak()] == [1, 10, 10]
    (tmp_path / "override").write_text("2")
    assert (peak(), (tmp_path / "starts").read_text()) == (2, "...")


def test_the_winners_command_overrules_a_variable_for_the_slices(tmp_path):
    with_script(tmp_path, "import jax\njax.numpy.ones(1)")
    (row,) = candidates(tmp_path, "--slices", "1", "train.py", POCKETPOD_SLICES="2")
    assert "--slices 1" in shlex.join(row["command"])


def test_runs_may_overwrite_what_earlier_runs_wrote_until_someone_else_changes_it(tmp_path):
    with_script(
        tmp_path, "import os\nprint(1, file=open('a', 'w'))\nos.system('echo 1 >b') and 1 / 0"
    )

    def cause():
        return candidates(tmp_path, "--report", "out", "train.py")[0]["cause"]

    assert [cause(), cause(), cause()] == ["It compiled no program for the pod."] * 3
    (tmp_path / "a").write_text("real")
    assert "PermissionError" in cause()
    assert (tmp_path / "a").read_text() == "real"


def test_values_reach_the_script_as_they_are(tmp_path):
    code = "import json, sys\nprint(json.dumps(sys.argv[1:]), file=open('seen', 'a'))"
    texts = ["a b", "$(touch x); é*", 'it\'s "q"', "--report", "{v}", "../..", "007"]
    flag = "v=" + ",".join(texts)
    arguments = "--slices", "2", "--report", "out", "--vary", flag, "train.py", "{v}", "n={devices}"
    rows = candidates(with_script(tmp_path, code), *arguments)
    assert sorted(map(json.loads, lines_of(tmp_path / "seen"))) == sorted(
        [v, "n=16"] for v in texts
    )
    assert [each["values"]["v"] for each in rows] == texts
    assert {each["cause"] for each in rows} == {"It compiled no program for the pod."}
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "seen", "out"}
    assert len([*tmp_path.glob("out/candidates/*/report.json")]) == len(texts)


ENDINGS = """
import os, signal, subprocess, sys, time

way = sys.argv[1]
if way == "hangs":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getpid(), worker.pid, file=open("pids", "a"), flush=True)
    time.sleep(600)
if way == "crashes":
    os.kill(os.getpid(), signal.SIGKILL)
if way == "overwrites":
    open("precious", "w")
if way == "asks":
    input()
sys.exit("There is no such option.")
"""


def test_however_a_run_ends_it_is_a_row_with_the_cause(tmp_path):
    (tmp_path / "precious").write_text("old")
    arguments = "--vary", "way=crashes,overwrites,asks,exits", "train.py", "{way}"
    causes = [each["cause"] for each in candidates(with_script(tmp_path, ENDINGS), *arguments)]
    wanted = "signal 9", "PermissionError", "EOFError", "There is no such option."
    assert all(word in cause for word, cause in zip(wanted, causes, strict=True)), causes
    assert (tmp_path / "precious").read_text() == "old"


def test_a_pipe_that_hides_an_error_does_not_make_a_candidate_fit(tmp_path):
    with_script(tmp_path, "import jax\njax.jit(lambda x: x @ x)(jax.numpy.eye(8))\nraise KeyError")
    (row,) = candidates(tmp_path, "sh", "-c", f"{shlex.quote(sys.executable)} train.py | cat")
    assert (row["outcome"], row["cause"]) == ("failed", "KeyError (at train.py:3)")


def test_a_run_is_ended_at_its_time_limit(tmp_path):
    (row,) = candidates(with_script(tmp_path, ENDINGS), "--timeout", "2s", "train.py", "hangs")
    assert (row["outcome"], "time limit, 2 s" in row["cause"]) == ("failed", True)


def test_runs_end_when_the_plan_is_killed(tmp_path):
    process = start(with_script(tmp_path, ENDINGS), "train.py", "hangs")
    support.wait_until(lambda: lines_of(tmp_path / "pids"))
    process.kill()
    support.finish(process)
    pids = (tmp_path / "pids").read_text().split()
    support.wait_until(lambda: {*map(support.state_of, pids)} <= {"", "Z"})


COUNTING = """
import glob, os, sys, time

os.mkdir(f"running-{os.getpid()}")
while len(glob.glob("running-*")) < int(sys.argv[1]) and not os.path.exists("counts"):
    time.sleep(0.01)
time.sleep(0.3)
count = len(glob.glob("running-*"))
print(count, file=open("counts", "a"))
os.rmdir(f"running-{os.getpid()}")
"""


@pytest.mark.parametrize(("free_bytes", "most"), [(1 << 40, 3), (pool._LEAST_RUN_BYTES, 1)])
def test_runs_go_side_by_side_within_the_jobs_and_the_memory(tmp_path, free_bytes, most):
    launcher = f"""
from pocketpod import _native, cli
_native.available_machine_bytes = lambda: {free_bytes}"""
    arguments = "plan", "--jobs", "3", "--vary", "n=1..4", "train.py", most, "{n}"
    support.python("-c", f"{launcher}\ncli.main()", *arguments, cwd=with_script(tmp_path, COUNTING))
    counts = lines_of(tmp_path / "counts")
    assert (len(counts), max(map(int, counts))) == (4, most)


SQUEEZING = """
import os, sys, time

print(sys.argv[1], file=open("starts", "a"), flush=True)
if sys.argv[1] == "new" and not os.path.exists("full"):
    os.symlink(f"/proc/{os.getpid()}", "alive")
    open("full", "w").close()
    time.sleep(600)
while not os.path.exists("full") or os.path.exists("alive"):
    time.sleep(0.01)
"""


def test_the_newest_run_is_put_back_if_memory_runs_out(tmp_path):
    launcher = """
import os
from pocketpod import _native, cli
_native.available_machine_bytes = lambda: 0 if os.path.exists("full") else 1 << 40
cli.main()"""
    arguments = "plan", "-j2", "--vary", "age=old,new", "train.py", "{age}"
    result = support.python("-c", launcher, *arguments, cwd=with_script(tmp_path, SQUEEZING))
    assert sorted(lines_of(tmp_path / "starts")) == ["new", "new", "old"]
    assert result.stdout.count("It compiled no program") == 2


def test_a_shell_script_that_goes_on_after_the_step_is_ended_too(tmp_path):
    script = f"{shlex.quote(sys.executable)} train.py --batch $0; sleep 600"
    (row,) = candidates(with_script(tmp_path, TRAIN), "--vary", "n=2", "sh", "-c", script, "{n}")
    assert (row["outcome"], row["step"]) == ("fits", "jit_train_step")


def test_a_terminal_gets_a_progress_bar(tmp_path):
    with_script(tmp_path, "")
    reader, terminal = pty.openpty()
    command = sys.executable, "-m", "pocketpod", "plan", "--vary", "n=[red],b", "train.py", "{n}"
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run(command, cwd=tmp_path, env=variables, stderr=terminal, stdout=subprocess.DEVNULL)
    shown = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader)
    os.close(terminal)
    assert "only the default, v5e-8" in shown
    assert "0/2" in shown
    assert "v5e-8 n=[red]" in shown
