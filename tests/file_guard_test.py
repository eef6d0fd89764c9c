"""A dry run leaves the files that were there before it as they are."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import safetensors.numpy

from pocketpod import config, file_guard
from pocketpod.file_guard import policy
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
    """Provides a function that starts the dry run, in a folder with a checkpoint."""
    monkeypatch.chdir(tmp_path)
    make(OLD)
    os.symlink("step_1", "run/latest")
    yield lambda **settings: file_guard.apply_settings(config.Settings(mode="dry", **settings))
    file_guard.apply_settings(config.Settings())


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
    "h5py": lambda: h5py.File(OLD, "w"),
    "safetensors": lambda: safetensors.numpy.save_file({"w": np.zeros(3)}, OLD),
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


COMMANDS = [
    f"echo 0 > {OLD}",
    f"cp /bin/sh {OLD}",
    f"echo 0 | tee {OLD}",
    f"sed -i s/real/fake/ {OLD}",
    f"truncate --size 0 {OLD}",
    f"touch new; mv new {OLD}",
    "mv run/step_1 trash",
    "rm -rf run/step_1",
    "find . -name '*.npy' -delete",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_other_programs_are_refused_too(start, command):
    start()
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(f"dry run .* --dry-overwrite .*/{re.escape(OLD)}", result.stderr)
    assert Path(OLD).read_text() == f"real {OLD}"


def test_other_programs_may_do_all_that_to_new_files_and_get_no_libstdcxx(start):
    shutil.rmtree("run")
    make("log")
    start()
    for command in COMMANDS:
        make(OLD)
        subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    subprocess.run("umask 27; echo more | tee -a log /dev/null > made", shell=True, check=True)
    assert (Path("log").read_text(), os.stat("made").st_mode & 0o777) == ("real logmore\n", 0o640)
    with subprocess.Popen("cat", bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        cat.stdin.write(b"x")
        assert cat.stdout.read(1) == b"x"  # Its libraries have been loaded by now.
        libraries = str([region.path for region in psutil.Process(cat.pid).memory_maps()])
    assert "libpocketpod_file_guard" in libraries
    assert "libstdc++" not in libraries


def test_programs_are_guarded_from_an_installation_with_a_space_in_its_path(start, monkeypatch):
    os.mkdir("My Projects")
    copy = shutil.copy(policy.LIBRARY, os.path.abspath("My Projects"))
    before = dict(os.environ)
    with monkeypatch.context() as patch:
        patch.setattr(policy, "LIBRARY", Path(copy))
        start()
        assert subprocess.run(["rm", OLD], stderr=subprocess.DEVNULL).returncode == 1
        start(dry_overwrite=True)
    assert os.environ == before


def test_a_hard_link_to_an_old_file_can_be_deleted_but_not_written_to(start):
    start()
    Path("best.npy").unlink(missing_ok=True)
    os.link(OLD, "best.npy")
    with pytest.raises(PermissionError):
        np.save("best.npy", np.zeros(3))
    subprocess.run(f"ln {OLD} another && rm best.npy another", shell=True, check=True)
    assert contents() == {OLD: f"real {OLD}".encode()}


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
    cached += ["data.lmdb/lock.mdb", ".git/index"]
    make("log", "tagged/CACHEDIR.TAG", *cached)
    Path("lock").touch()
    start()
    with open("log", "a") as log:
        log.write(", and more")
    assert Path("log").read_text() == "real log, and more"
    subprocess.run(
        "echo 1 > lock; sh -c 'echo 2 > lock'; cd home/a; echo > b", shell=True, check=True
    )
    for name in ("lock", os.devnull, *cached):
        Path(name).write_text("new")
    for name in cached:
        os.remove(name)


def test_a_project_that_lies_in_a_cache_is_no_cache(start, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent))
    start()
    monkeypatch.chdir("/")
    with pytest.raises(PermissionError):
        os.remove(tmp_path / OLD)


def test_os_open_can_still_be_sent_to_a_worker(start):
    start()
    assert pickle.loads(pickle.dumps(os.open)) is os.open
    assert os.open in os.supports_dir_fd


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
    assert (result.stdout, result.stderr.count("PermissionError: ")) == ("removed\n", 2)
    assert (tmp_path / "old").read_text() == "real"
    assert run(tmp_path, code, "--mode", "dry", "--dry-overwrite").returncode == 0
    assert (tmp_path / "old").read_text() == ""


def test_files_of_a_container_image_stay_old_when_they_are_touched(tmp_path):
    """Any change copies a file up from overlayfs's lower layer, and the copy is newly born."""
    for folder in ("lower", "upper", "work", "merged"):
        (tmp_path / folder).mkdir()
    mount = "mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged"
    mounted = ("unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh")
    if subprocess.run([*mounted, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("This user may not mount an overlay.")
    touches = ["chmod 600 0", "touch -c 1", "echo -n >> 2", "ln 3 link", "chown $(id -u) 4"]
    for name in range(len(touches)):
        (tmp_path / "lower" / str(name)).write_text("real")
    code = f"""
        import os
        os.chdir("merged")
        for name, touch in enumerate({touches}):
            assert os.system(touch) == 0
            os.system(f"rm {{name}}; echo 0 > {{name}}; echo 0 > link; cat {{name}}")
            os.system("rm link")
    """
    script = jobs.script(tmp_path, code, "")
    command = ("-m", "pocketpod", "run", "--quiet", "--mode", "dry", script)
    result = support.python(*command, command=(*mounted, sys.executable), cwd=tmp_path)
    assert result.stdout == "real" * len(touches), result.stderr


def test_a_dry_run_replaces_xlas_dumps_and_cleans_up_at_exit_without_a_word(tmp_path):
    code = """
        import os, tempfile
        os.environ["XLA_FLAGS"] = "--xla_dump_to=dump"
        import jax
        draft = tempfile.NamedTemporaryFile(dir=".")
        same = jax.jit(lambda x: x + 1)
        same(1.0).block_until_ready()
    """
    for _ in range(2):
        (notice,) = run(tmp_path, code, "--mode", "dry").stderr.splitlines()
        assert "DRY RUN" in notice
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dump", "job.py"]


def test_each_function_of_libc_works_on_a_new_file_and_fails_on_an_old_one(tmp_path):
    code = """
        import ctypes, os
        libc = ctypes.CDLL(None, use_errno=True)
        HERE, FLAGS, ZERO = -100, os.O_WRONLY | os.O_TRUNC, ctypes.c_long(0)
        libc.tmpfile.restype = ctypes.c_void_p
        def fresh():
            open("fresh", "w").close()
            return b"fresh"
        for names, arguments in {
            "open open64 __open_2 __open64_2": lambda f: (f, FLAGS),
            "openat openat64 __openat_2 __openat64_2": lambda f: (HERE, f, FLAGS),
            "creat creat64": lambda f: (f, 0o600),
            "fopen fopen64": lambda f: (f, b"wb"),
            "freopen freopen64": lambda f: (f, b"w+", ctypes.c_void_p(libc.tmpfile())),
            "truncate truncate64": lambda f: (f, ZERO),
            "ftruncate ftruncate64": lambda f: (os.open(f, os.O_WRONLY | os.O_APPEND), ZERO),
            "unlink remove": lambda f: (f,),
            "unlinkat": lambda f: (HERE, f, 0),
            "rename": lambda f: (f, b"trash"),
            "renameat renameat2": lambda f: (HERE, fresh(), HERE, f, 0),
        }.items():
            for name in names.split():
                with open("new", "w") as new:
                    new.write("draft")
                libc[name](*arguments(b"new"))
                assert not os.path.exists("new") or not os.path.getsize("new"), name
                libc[name](*arguments(b"old"))
                assert (ctypes.get_errno(), open("old").read()) == (1, "real"), name
                print(name)
    """
    (tmp_path / "old").write_text("real")
    result = run(tmp_path, code, "--mode", "dry")
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.split()) == result.stderr.count("A dry run does not") == 24


def test_a_dry_run_spares_what_native_libraries_have_stored(tmp_path):
    code = """
        import contextlib, os, sqlite3, h5py, numpy as np, safetensors.numpy, tensorstore as ts
        values = np.full(4, 0 if "POCKETPOD_MODE" in os.environ else 7)
        def hdf5(name):
            with h5py.File(name, "w") as file:
                file["w"] = values
        def zarr(name):
            spec = {"driver": "zarr", "kvstore": f"file://{os.path.abspath(name)}"}
            opening = ts.open(spec, create=True, open=True, shape=[4], dtype=ts.int64)
            opening.result().write(values).result()
        def sqlite(name):
            with contextlib.closing(sqlite3.connect(name)) as database:
                database.execute(f"pragma user_version = {values[0]}")
        def tensors(name):
            safetensors.numpy.save_file({"w": values}, name)
        for save in (hdf5, zarr, sqlite, tensors):
            for _ in range(2):
                save(f"{save.__name__}-{values[0]}")
            try:
                save(f"{save.__name__}-7")
            except Exception:
                print(save.__name__)
    """
    assert run(tmp_path, code).stdout == ""
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    result = run(tmp_path, code, "--mode", "dry")
    assert result.stdout.split() == ["hdf5", "zarr", "sqlite", "tensors"], result.stderr
    assert {path: path.read_bytes() for path in before} == before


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
