"""Starts scripts as several hosts."""

import re
import textwrap

from tests import support

PRELUDE = """\
import os, signal, sys, time, jax, jax.numpy as jnp, numpy as np
from tests.on_hosts.support import over, spread
host = jax.process_index()
x = spread(np.arange(64.0, dtype=np.float32), over())
"""
INITIALIZED = "import jax; jax.distributed.initialize()\n" + PRELUDE
PRELUDE_LINES = PRELUDE.count("\n")


def script(folder, code, prelude=PRELUDE):
    path = folder / "job.py"
    path.write_text(prelude + textwrap.dedent(code).lstrip("\n"))
    return path


def start(*arguments, pod="v5e:2x2 --slices 2 --quiet", hosts=2, **options):
    command = ("-m", "pocketpod", "run", "--topology", *pod.split(), "--hosts", hosts)
    return support.start(*command, *arguments, JAX_PLATFORMS=None, **options)


def run(*arguments, **options):
    return support.finish(start(*arguments, **options))


def lines_of(host, text):
    """Returns the lines of a host, also those that are tagged as in "[hosts 0-3,7]"."""

    def includes(tag):
        ranges = (each.split("-") for each in tag.split(","))
        return any(int(ends[0]) <= host <= int(ends[-1]) for ends in ranges)

    tagged = re.findall(r"^\[hosts? +([\d,-]+)\] (.*)$", text, re.MULTILINE)
    return [line for tag, line in tagged if includes(tag)]


def run_cases(names, *flags, selected=""):
    """Has four hosts run the `selected` cases of these files in on_hosts/, and pass them all."""
    pytest = ("-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-k", selected)
    pytest += tuple(f"tests/on_hosts/{name}.py" for name in names)
    where = {"cwd": support.ROOT, "PYTEST_ADDOPTS": None}
    command = (*flags, "--timeout=120", *pytest, "-p", "tests.on_hosts.initialized", "-x")
    result = run(*command, pod="v5e:2x2 --slices 4", hosts="all", **where)
    assert result.returncode == 0, result.stdout + result.stderr
    count = support.python(*pytest, "--collect-only", **where).stdout.count("::test_")
    assert count > 0
    for host in range(4):
        assert lines_of(host, result.stdout)[-1].startswith(f"{count} passed")
