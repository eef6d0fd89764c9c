"""Jobs of many hosts and of many devices, whose programs one host computes for all."""

import json
import os
import re

import pytest

from tests import jobs, support
from tests.jobs import lines_of


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ("--mode fold", "programs copies folded"),
        ("--mode dry", "folded"),
        ("--mode dry --dry-limit 1MiB --dry-reads error", "dry"),
    ],
)
def test_the_cases_that_every_host_runs(flags, files):
    jobs.run_cases(files.split(), *flags.split(), selected="not what_may_rightly_differ")


def test_a_thousand_devices_on_many_hosts_compile_and_compute_each_program_once(tmp_path):
    code = """
        from pocketpod.compat import xla
        from pocketpod.compiler import pipeline
        def count(module, name):
            function = getattr(module, name)
            def counted(*args, **kwargs):
                os.write(2, f"{name} {time.time_ns()}\\n".encode())
                return function(*args, **kwargs)
            setattr(module, name, counted)
        count(xla, "compile_module"), count(pipeline, "partition")
        print(jax.local_device_count(), jax.jit(lambda x: (x * x[::-1]).max())(x))
        print(jax.jit(lambda: jnp.arange(3) + 1)())
    """
    prelude = jobs.PRELUDE.replace("np.arange(64.0", "np.arange(1024.0")
    result = jobs.run(jobs.script(tmp_path, code, prelude), pod="v5p:8x8x16 --quiet", hosts=8)
    assert result.stdout == f"[hosts 0-7] 128 {511.0 * 512}\n[hosts 0-7] [1 2 3]\n", result.stderr
    # Partitioning is a compile too, which is stopped early.
    assert (result.stderr.count("compile_module"), result.stderr.count("partition")) == (2 + 1, 1)


def test_auto_passes_arrays_between_a_folded_program_and_one_that_needs_gloo(tmp_path):
    code = """
        from jax.experimental.custom_partitioning import custom_partitioning
        from pocketpod import plugin
        double = custom_partitioning(lambda x: 2 * x)
        double.def_partition(
            lambda mesh, args, out: (mesh, lambda x: 2 * x, out.sharding, (args[0].sharding,)),
            sharding_rule="i -> i",
        )
        connected = lambda: len(plugin.active().membership.job.connections._made)
        y = (x + 1).block_until_ready()
        print(y.max(), connected())
        y = jax.jit(lambda y: double(y) - y.max())(y).block_until_ready()
        print(y.sum(), connected())
    """
    result = jobs.run(jobs.script(tmp_path, code), pod="v5e:4x8 --quiet")
    assert lines_of(0, result.stdout) == lines_of(1, result.stdout) == ["64.0 0", "64.0 1"]


@pytest.mark.parametrize("ending", ["pass", "jax.distributed.shutdown()", "os._exit(0)"])
def test_a_host_can_read_its_shards_after_the_leaders_script_has_ended(tmp_path, ending):
    code = f"""
        import atexit
        y = (x + 1).block_until_ready()
        def read():
            time.sleep(0.5)
            print(y.addressable_data(0)[0], flush=True)
        if host == 1:
            jax.distributed.shutdown()
            atexit.register(read)
        else:
            {ending}
    """
    result = jobs.run("--mode=fold", jobs.script(tmp_path, code, jobs.INITIALIZED))
    assert (result.returncode, result.stdout) == (0, "[host 1] 33.0\n"), result.stderr


@pytest.mark.parametrize(
    ("fault", "code", "verdict"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "host 5 died of signal 9"),
        ("x = -x", 1, r"host 5: jit_negative"),
    ],
)
def test_a_faulty_host_among_many_is_named(tmp_path, fault, code, verdict):
    script = f"""
        x.sum().block_until_ready()
        if host == 5:
            {fault}
        print(x.sum())
    """
    result = jobs.run(jobs.script(tmp_path, script), pod="v5e:4x8 --quiet", hosts="all")
    assert (result.returncode, result.stdout) == (code, "")
    assert re.search(verdict, result.stderr[result.stderr.rindex("pocketpod: ") :])


def test_hosts_that_disagree_on_who_takes_part_are_told(tmp_path):
    code = "host < 3 and spread(np.arange(48), over(*range(host == 1, 3))).sum().item()"
    result = jobs.run("--mode=fold", jobs.script(tmp_path, code), pod="v5e:2x2 --slices 4", hosts=4)
    assert "The hosts are about to run different programs" in result.stderr


def test_a_dry_run_on_hosts_has_the_report_of_one_process(tmp_path):
    code = """
        step = jax.jit(lambda w: w - w.mean(0) @ w.T @ w, donate_argnums=0)
        w = jax.jit(lambda: jnp.ones((1 << 17, 1 << 14)), out_shardings=over())()
        for _ in range(3):
            w = step(w)
    """
    prelude = "import jax, jax.numpy as jnp\nfrom tests.on_hosts.support import over\n"
    script, reports = jobs.script(tmp_path, code, prelude), []
    for flags in (["--hosts=1"], ["--hosts=8"], ["--as-host=5"]):
        command = "-m", "pocketpod", "run", "--topology=v5e:4x8", "--mode=dry", *flags
        support.python(*command, f"--report={tmp_path}/report", script, JAX_PLATFORMS=None)
        reports.append(json.loads((tmp_path / "report/report.json").read_text()))
    assert reports[0]["peak_hbm_bytes"] >= (1 << 33) // 32
    for key in ("outcome", "peak_hbm_bytes", "hbm", "links", "programs", "findings"):
        assert reports[0][key] == reports[1][key] == reports[2][key], key


def test_forked_hosts_share_their_imports_and_nothing_that_a_pods_hosts_lack(tmp_path):
    (tmp_path / "model.py").write_text("import numpy.random\nclass Model: ...\n")
    code = """
        '''A docstring.'''
        import os, sys, model
        os.environ["JAX_ENABLE_X64"] = "1"
        import multiprocessing, random, jax, numpy as np, psutil
        shared = psutil.Process().memory_full_info()
        words = random.random(), np.random.random(), multiprocessing.current_process().authkey.hex()
        is_shared = shared.uss < shared.rss / 2
        print(jax.process_index(), jax.numpy.ones(1).dtype, is_shared, hash("a"), *words)
    """
    script = jobs.script(tmp_path, code, "")
    result = jobs.run(script, pod="v5e:4x8 --quiet", hosts="all", PYTHONHASHSEED=None)
    rows = [lines_of(host, result.stdout)[0].split() for host in range(8)]
    index, dtype, is_shared, string_hash, *distinct = zip(*rows, strict=True)
    assert (index, {*dtype}) == (tuple("01234567"), {"float64"})
    assert {*is_shared[4:]} == {"True"}
    assert len({*string_hash}) == 4
    assert [len({*column}) for column in distinct] == [8, 8, 8]


@pytest.mark.parametrize(
    ("library", "check"),
    [
        (
            "import threading; t = threading.Timer(9, id); t.daemon = True; t.start()",
            "t.is_alive()",
        ),
        ("f = open(__file__, 'rb', 0)", "f.read(1) == b'f'"),
        ("import jax; n = jax.process_count()", "n == 8"),
    ],
)
def test_a_library_that_a_fork_would_break_is_imported_by_each_host(tmp_path, library, check):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(library)
    script = jobs.script(tmp_path, f"import json\nfrom library import *\nprint({check})", "")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    result = jobs.run(script, pod="v5e:4x8 --quiet", hosts="all", PYTHONPATH=path)
    assert (result.stdout, result.stderr) == ("[hosts 0-7] True\n", "")


@pytest.mark.parametrize(
    ("program", "statement"),
    [
        ("app/__main__.py", "file = open(path, 'w'); file.write(__name__)"),
        ("-m app", "library.files.append(open(path, 'w')); library.files[0].write(__name__)"),
        ("app", "model = Model()"),
    ],
)
def test_what_a_host_has_left_open_is_finalized_at_its_exit(tmp_path, program, statement):
    """JAX keeps a pytree's class, and with it the script's globals."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text("files = []\ndef keeps_its_globals(): ...")
    (tmp_path / "app").mkdir()
    code = f"""
        import jax, library
        path = f"{{jax.process_index()}}.log"
        class Model:
            def __del__(self, open=open, path=path):
                with open(path, 'w') as file: file.write('__main__')
        jax.tree_util.register_pytree_node(Model, Model.__del__, Model)
        {statement}
    """
    jobs.script(tmp_path, code, "").rename(tmp_path / "app/__main__.py")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    result = jobs.run(*program.split(), pod="v5e:4x8 -q", hosts=8, cwd=tmp_path, PYTHONPATH=path)
    assert (result.returncode, result.stderr) == (0, "")
    assert [log.read_text() for log in tmp_path.glob("*.log")] == ["__main__"] * 8
