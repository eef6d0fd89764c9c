"""A dry run leaves the files that were there before it as they are."""

import json
import os
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pocketpod import config, file_guard
from tests import jobs, support

OLD = "run/step_1/weights.npy"


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"real {name}")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a function that starts the dry run, in a folder with a checkpoint."""
    monkeypatch.chdir(tmp_path)
    make(OLD)
    os.symlink("step_1", "run/latest")
    yield lambda **settings: file_guard.follow(config.Settings(mode="dry", **settings))
    file_guard.follow(config.Settings())


def through_a_descriptor(change):
    descriptor = os.open("run/step_1", os.O_RDONLY)
    try:
        change(descriptor)
    finally:
        os.close(descriptor)


def replace_with_new():
    with tempfile.NamedTemporaryFile(dir=".") as new:
        os.replace(new.name, OLD)


def truncate_after_appending():
    with open(OLD, "a") as file:
        os.ftruncate(file.fileno(), 0)


CHANGES = {
    "np.save": lambda: np.save(OLD, np.zeros(3)),
    "pickle": lambda: Path(OLD).write_bytes(pickle.dumps(0)),
    "in place": lambda: np.memmap(OLD, mode="r+"),
    "bytes": lambda: os.open(os.fsencode(OLD), os.O_WRONLY),
    "append and truncate": lambda: os.open(OLD, os.O_WRONLY | os.O_APPEND | os.O_TRUNC),
    "through a link": lambda: Path("run/latest/weights.npy").write_text(""),
    "copy": lambda: shutil.copy(__file__, OLD),
    "truncate": lambda: os.truncate(OLD, 0),
    "ftruncate": truncate_after_appending,
    "replace": replace_with_new,
    "remove": lambda: Path(OLD).unlink(missing_ok=True),
    "remove by dir_fd": lambda: through_a_descriptor(lambda d: os.unlink("weights.npy", dir_fd=d)),
    "open by dir_fd": lambda: through_a_descriptor(
        lambda d: os.open("weights.npy", os.O_TRUNC, dir_fd=d)
    ),
    "rmtree": lambda: shutil.rmtree("run/step_1/", ignore_errors=True),
    "rename the folder": lambda: os.rename("run/step_1", "trash"),
    "move": lambda: shutil.move(OLD, "trash"),
    "after a touch": lambda: (Path(OLD).touch(), os.chmod(OLD, 0o600), os.remove(OLD)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_before_anything_is_lost(start, change):
    before = contents()
    start()
    with pytest.raises(PermissionError, match=f"dry run .* --dry-overwrite .*/{re.escape(OLD)}"):
        CHANGES[change]()
    assert contents() == before


def test_a_link_is_kept_and_so_is_what_is_new_in_a_folder_that_cannot_go(start):
    start()
    make("run/step_2/weights.npy")
    before = contents()
    for change in (lambda: os.remove("run/latest"), lambda: shutil.rmtree("run")):
        with pytest.raises(PermissionError):
            change()
    assert (contents(), os.readlink("run/latest")) == (before, "step_1")


def test_a_file_system_without_birth_times_is_guarded_too(start, monkeypatch):
    monkeypatch.setattr(file_guard._native, "birth_time_ns", lambda _: 0)
    start()
    with open(OLD, "a") as file:
        file.write("more")
    with pytest.raises(PermissionError):
        os.remove(OLD)


def test_the_runs_own_files_are_its_to_change_whoever_made_them(start):
    start()
    assert (
        os.system(
            "mkdir run/draft && echo 0 > run/draft/weights && touch -d 2001-01-01 run/draft/*"
        )
        == 0
    )
    shutil.copy2(OLD, "copy")
    os.rename("run/draft", "run/step_2")
    for name in ("run/step_2/weights", "copy"):
        Path(name).write_text("again")
    os.replace("copy", "run/step_2/weights")
    shutil.rmtree("run/step_2")
    assert [*contents()] == [OLD]


def test_appending_locks_devices_and_caches_stay_allowed(start, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("home"))
    cached = ["home/a/b", "__pycache__/a.pyc", "tagged/a/b", f"run/jit_f-{'0' * 64}-atime"]
    make("log", "tagged/CACHEDIR.TAG", *cached)
    Path("lock").touch()
    start()
    with open("log", "a") as log:
        log.write(", and more")
    assert Path("log").read_text() == "real log, and more"
    for name in ("lock", "lock", os.devnull, *cached):
        Path(name).write_text("new")
    for name in cached:
        os.remove(name)


def test_a_project_that_lies_in_a_cache_is_no_cache(start, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent))
    start()
    with pytest.raises(PermissionError):
        os.remove(OLD)


def test_the_setting_allows_it(start):
    start(dry_overwrite=True)
    shutil.rmtree("run")
    assert contents() == {}


def run(folder, code, *flags):
    command = ("-m", "pocketpod", "run", "--quiet", *flags, jobs.script(folder, code, ""))
    return support.python(*command, cwd=folder, JAX_PLATFORMS=None)


def test_the_command_guards_from_the_first_line_on_and_in_child_processes(tmp_path):
    (tmp_path / "old").write_text("real")
    code = """
        import os, subprocess, sys
        open("new", "w").write("draft")
        child = "import os; os.remove('new'); print('removed'); os.remove('old')"
        subprocess.run([sys.executable, "-c", child], env=os.environ | {"JAX_PLATFORMS": "cpu"})
        open("old", "w")
    """
    result = run(tmp_path, code, "--mode", "dry")
    assert (result.stdout, result.stderr.count("PermissionError")) == ("removed\n", 2)
    assert (tmp_path / "old").read_text() == "real"
    assert run(tmp_path, code, "--mode", "dry", "--dry-overwrite").returncode == 0
    assert (tmp_path / "old").read_text() == ""


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("import jax", {"POCKETPOD_MODE": "dry"}),
        ("import pocketpod; pocketpod.configure(mode='dry')", {"JAX_PLATFORMS": None}),
        pytest.param(
            "import os, sys, pocketpod; pocketpod.configure(mode='dry'); "
            "os.execl(sys.executable, sys.executable, '-c', 'import jax; open(\"old\", \"w\")')",
            {},
            id="and what they start",
        ),
    ],
)
def test_so_do_the_other_ways_to_start_a_dry_run(tmp_path, code, variables):
    (tmp_path / "old").write_text("real")
    assert "--dry-overwrite" in support.failure_of(
        f"{code}; open('old', 'w')", cwd=tmp_path, **variables
    )


def test_a_dry_run_spares_orbax_checkpoints_and_replaces_its_own_report(tmp_path):
    code = """
        import os, jax.numpy as jnp, orbax.checkpoint as ocp
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = lambda: ocp.CheckpointManager(os.path.abspath("steps"), options=options)
        def save(step, size):
            with manager() as saver:
                saver.save(step, args=ocp.args.StandardSave({"w": jnp.full(size, step)}))
        if "POCKETPOD_MODE" not in os.environ:
            save(1, 2**15), save(2, 2**15)
        else:
            for step, size in ((3, 2**15), (4, 8)):
                try:
                    save(step, size)
                except Exception as error:
                    print(type(error).__name__, manager().all_steps())
    """
    assert run(tmp_path, code, "--report", "out").returncode == 0
    steps = tmp_path / "steps"
    before = {path: path.read_bytes() for path in steps.rglob("*") if path.is_file()}
    result = run(tmp_path, code, "--report", "out", "--mode", "dry", "--dry-limit", "1KiB")
    # The second checkpoint is computed, so it is saved. It may not push a real one out.
    assert result.stdout == "JaxRuntimeError [1, 2]\nPermissionError [1, 2, 4]\n", result.stderr
    assert {path: path.read_bytes() for path in before} == before
    assert json.loads((tmp_path / "out" / "report.json").read_text())["mode"] == "dry"
