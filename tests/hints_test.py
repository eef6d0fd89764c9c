"""Variables, flags in the wrong place, and the interactive prompt."""

import json
import os
import subprocess
import sys

import jax
import pytest

import pocketpod
from pocketpod import cli, config, testing
from pocketpod.launch import command, options
from pocketpod.report import hints
from tests import support

USE = "import jax; print(jax.devices()[0].platform)"


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(hints, "printed", [])


def parsed(*words):
    return cli._parser().parse_args(["run", *words])


def test_every_long_flag_of_run_has_a_variable():
    flags = [a.option_strings for a in parsed().parser._actions if a.dest != "help"]
    names = {next((f for f in each if f.startswith("--")), None) for each in flags} - {None}
    variables = [*config.RUN_VARIABLES.values(), *(s.variable for s in config.SETTINGS.values())]
    assert {f"POCKETPOD_{name[2:].upper().replace('-', '_')}" for name in names} == {*variables}


def test_a_flag_wins_over_its_variable():
    os.environ.update(POCKETPOD_HOSTS="4", POCKETPOD_TIMEOUT="2m", POCKETPOD_QUIET="yes")
    os.environ.update(POCKETPOD_RESTARTS="3", POCKETPOD_FAIL_HOST="1@5")
    launch = options.Options.parse(parsed("--hosts=2"), config.Settings("v5e-16"))
    assert launch == options.Options(2, 120, options.InjectedFailure(1, 5), 3)
    assert (options.is_quiet(parsed()), options.is_quiet(parsed("--no-quiet"))) == (True, False)


@pytest.mark.parametrize("variable", config.RUN_VARIABLES.values())
def test_a_bad_value_names_its_variable(capsys, variable):
    os.environ[variable] = "zebra"
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "-m", "train"])
    assert capsys.readouterr().err.startswith(f"pocketpod: {variable}")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("POCKETPOD_TOPOLGY", "POCKETPOD_TOPOLOGY"),
        ("pocketpod_mode", "POCKETPOD_MODE"),
        ("POCKETPOD_FAILON", "POCKETPOD_FAIL_ON"),
        ("POCKETPOD_TPU", "POCKETPOD_TOPOLOGY"),
        ("POCKETPOD_DRY_RUN", "POCKETPOD_MODE=dry"),
        ("POCKETPOD_ZEBRA", None),
    ],
)
def test_an_unknown_variable_is_named_once(capsys, name, meant):
    os.environ.update({name: "1", "POCKETPOD_PYTHON": "python3", "POCKETPOD_HBM": "off"})
    hints.check_spelling()
    hints.check_spelling()
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert line.endswith(f"Did you mean {meant!r}?" if meant else "is ignored.")


def test_a_misspelt_code_to_ignore_gets_the_right_one():
    with pytest.raises(ValueError, match="Did you mean 'padding'"):
        testing.assert_no_findings(ignore=["pading"])


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("train.py --topology v5e-16", "--topology goes"),
        ("train.py --lr 1 --mode=dry --quiet", "--mode, --quiet go"),
        ("-m train --hosts 2", "--hosts goes"),
        ("train.py --mode eval -q --help", None),
        ("train.py --report out", None),
        ("--slices 2 train.py --slices 2", None),
        ("-m pytest --quiet --timeout 60", None),
    ],
)
def test_our_flags_after_the_script_get_a_hint_unless_they_are_its_own(
    tmp_path, monkeypatch, line, flags
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("parser.add_argument('--report')")
    given = parsed(*line.split())
    typed = command.parse(given.program, is_module=given.is_module)
    hint = command.misplaced_flags(typed, given.parser, given)
    assert (hint and hint.partition(" to the program")[0]) == flags


def test_a_setting_without_the_platform_gets_one_hint_for_a_script_and_its_child():
    code = f"{USE}; import subprocess, sys; subprocess.run([sys.executable, '-c', {USE!r}])"
    result = support.python("-c", code, JAX_PLATFORMS=None, POCKETPOD_TOPOLOGY="v5e-16")
    (line,) = result.stderr.splitlines()
    assert result.stdout.split() == ["cpu", "cpu"]
    assert "POCKETPOD_TOPOLOGY is set, but pocketpod is not selected" in line


def test_compile_only_devices_and_configure_use_a_setting_and_get_no_hint():
    code = f"""
        import pocketpod
        from jax.experimental import topologies
        topologies.get_topology_desc("", "pocketpod")
        pocketpod.configure()
        {USE}
    """
    assert support.output_of(code, JAX_PLATFORMS=None, POCKETPOD_TOPOLOGY="v5e-16") == "tpu"


def test_a_suite_with_the_marker_gets_no_hint_about_its_settings(tmp_path):
    marked = "@pytest.mark.skip\n@pytest.mark.pocketpod('v5e-4')\ndef test_marked(): pass"
    (tmp_path / "test_it.py").write_text(f"import pytest\n{marked}\ndef test_plain(): {USE}")
    variables = {"JAX_PLATFORMS": None, "PYTEST_ADDOPTS": None, "POCKETPOD_REPORT": "out"}
    result = support.python("-m", "pytest", "-s", cwd=tmp_path, **variables)
    assert ("1 passed, 1 skipped" in result.stdout, result.stderr) == (True, "")


def test_pytest_does_not_hide_the_hint_of_a_test_that_passes(tmp_path):
    (tmp_path / "test_it.py").write_text(f"def test_plain(): {USE}")
    variables = {"JAX_PLATFORMS": None, "PYTEST_ADDOPTS": None, "POCKETPOD_FAIL_ON": "all"}
    result = support.python("-m", "pytest", cwd=tmp_path, **variables)
    assert result.stdout.count("POCKETPOD_FAIL_ON is set, but pocketpod is not selected") == 1


def test_variables_that_do_not_do_what_they_say_get_a_line_each():
    variables = {"JAX_PLATFORM_NAME": "cpu", "POCKETPOD_RESTARTS": "1", "POCKETPOD_SLICE": "2"}
    result = support.python("-c", USE, **variables)
    misspelt, overruling, unread = result.stderr.splitlines()
    assert result.stdout == "cpu\n"
    assert "Did you mean 'POCKETPOD_SLICES'?" in misspelt
    assert "JAX_PLATFORM_NAME=cpu overrules" in overruling
    assert "POCKETPOD_RESTARTS has no effect" in unread


def test_hosts_without_the_command_are_refused():
    assert "only `pocketpod run` can start" in support.failure_of(USE, POCKETPOD_HOSTS="2")


def test_an_error_at_the_prompt_fails_nothing_and_fail_on_works_without_the_command(tmp_path):
    lines = "import jax\n_ = [jax.jit(lambda y: y + n)(1.0) for n in range(10)]\n1 / 0\n"
    variables = {"POCKETPOD_REPORT": str(tmp_path), "POCKETPOD_FAIL_ON": "recompile"}
    environment = os.environ | variables | {"JAX_PLATFORMS": "pocketpod"}
    result = subprocess.run(
        [sys.executable, "-i"],
        input=lines,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "ZeroDivisionError" in result.stderr
    assert json.loads((tmp_path / "report.json").read_text())["outcome"] == "finished"
    assert result.returncode == 3
    assert "POCKETPOD_FAIL_ON fails this run, for recompile" in result.stderr


def test_a_late_configure_says_to_restart_the_kernel():
    jax.devices()
    with pytest.raises(RuntimeError, match="restart the kernel"):
        pocketpod.configure("v5e:4x4")
