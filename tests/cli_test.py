"""The pocketpod command."""

import json
import signal

import pytest

from pocketpod import cli
from tests import support

SHOW = """
import sys, jax
print(sys.argv[1:], jax.device_count(), jax.default_backend())
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["show.py"], ["-m", "show"]])
def test_run_passes_on_settings_arguments_and_the_exit_code(tmp_path, program):
    (tmp_path / "show.py").write_text(SHOW)
    settings = ["--topology", "v5p-16", "--slices=2", "--no-pose-as-tpu"]
    arguments = ["--slices", "a b", "--", "-m", "$HOME", "--help"]
    result = support.python(
        "-m", "pocketpod", "run", *settings, *program, *arguments, cwd=tmp_path, JAX_PLATFORMS="cpu"
    )
    assert (result.stdout, result.returncode) == (f"{arguments} 16 pocketpod\n", 7)


def test_run_passes_on_signals(tmp_path):
    script = tmp_path / "wait.py"
    script.write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))\n"
        "print('waiting', flush=True)\n"
        "time.sleep(600)"
    )
    process = support.start("-m", "pocketpod", "run", script)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGTERM)
    assert support.finish(process).returncode == 42


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name a script"),
        (["run", "no-such-program"], "there is no script or command 'no-such-program'."),
        (
            ["run", "--topolgy", "v5e-8", "train.py"],
            "no flag --topolgy. Did you mean '--topology'?",
        ),
        (["run", "-q", "--hbm", "1GB", "--fail_on=all", "train.py"], "Did you mean '--fail-on'?"),
        (["run", "-mode", "dry", "train.py"], "Did you mean '--mode'?"),
        (["run", "--top", "v5e-8", "train.py"], "Did you mean '--topology'?"),
        (["run", "--zebra", "train.py"], "unrecognized arguments: --zebra"),
        (["run", "--mode", "drry", "-m", "train"], "Did you mean 'dry'?"),
        (["run", "--fail-on", "donated", "-m", "train"], "Did you mean 'not-donated'?"),
        (["run", "--fail-on", "recompiles", "-m", "train"], "Did you mean 'recompile'?"),
        (["topology", "v5e-8", "--jsno"], "Did you mean '--json'?"),
        (["topologies"], "Did you mean 'topology'?"),
        (["train.py"], "write: pocketpod run train.py"),
        (["--mode", "dry", "run", "train.py"], "put --mode after the command"),
        (["run", "--hbm", "lots", "-m", "train"], "For example: --hbm=512MiB"),
        (["topology", "v5x:4x4"], "Did you mean 'v5e:4x4'?"),
        (["topology", "v5e-8", "--slices", "0"], "--slices='0'"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_topology_without_a_name_lists_the_chips(capsys):
    cli.main(["topology"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["v4", "v5e", "v5p", "v6e", "tpu7x"]


def test_topology_prints_the_facts_and_a_map(capsys):
    cli.main(["topology", "TPU", "v5", "lite:4x4", "--slices", "2"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"chips 32", "hosts 8, with 2x2 chips each", "wraparound none"} <= set(lines)
    assert "HBM 15.7 GiB a device, 503.9 GiB in all" in lines
    assert lines[-4:] == ["0-0-1-1", "0-0-1-1", "2-2-3-3", "2-2-3-3"]


def test_the_map_of_the_largest_pod_stays_small(capsys):
    cli.main(["topology", "v5p:16x20x28"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) <= 80


def test_topology_as_json(capsys):
    cli.main(["topology", "v6e:8x16", "--json"])
    pod = json.loads(capsys.readouterr().out)
    assert (pod["chips"], pod["hosts"], pod["wraparound"]) == (128, 32, [False, True])
    assert pod["devices"][2] == {
        "id": 8,
        "host_index": 0,
        "slice_index": 0,
        "coords": [0, 1, 0],
        "core_on_chip": 0,
    }
    assert {"start": [3, 15, 0], "end": [3, 0, 0], "axis": 1, "wraps": True} in pod["links"]


def test_the_command_alone_lists_its_commands(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    assert {"run", "plan", "diff", "topology"} <= {*capsys.readouterr().out.split()}


def test_pytest_does_not_warn_that_the_package_was_imported_before_it(recwarn):
    pytest.register_assert_rewrite("pocketpod")  # pytest does so for the packages of its plugins.
    assert recwarn.list == []
