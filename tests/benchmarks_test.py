"""The benchmarks run, at sizes that say nothing of speed."""

import re

import pytest

from benchmarks.__main__ import NAMES
from tests import support


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ("benchmarks.overhead --rounds=1 --calls=2 --batch_size=8", 10),
        ("benchmarks.compile_only --rounds=1 --compared=v5e-4 --largest=v5e-4", 3),
        ("benchmarks.folding --rounds=1 --cases=ring,gradients --devices=16", 17),
        ("benchmarks.copies --rounds=1 --arrays=2 --megabytes=1 --shards=16", 7),
        ("benchmarks.checkpoints --mebibytes=1", 2),
        ("benchmarks.large_models --layers=1 --leaves=2 --devices=4", 6),
        ("benchmarks.hosts --rounds=1 --shrink=1000 --faults exits", 5),
        ("benchmarks.many_hosts --pod=v5e:2x4 --cases start_up steps faults", 3),
        ("benchmarks.planning --topologies=v5e-4", 1),
        ("benchmarks.ragged_dot --rounds=1 --rows=64 --width=8", 2),
        ("benchmarks.kernels --rounds=1 --length=128 --devices=8", 5),
        ("benchmarks.report --rounds=1 --programs=2 --calls=2 --pod=v5e-4", 4),
        ("benchmarks.sharding_groups --rounds=1 --members=100", 2),
        ("benchmarks.stress --scale=0 --cases transfers", 3),
        ("benchmarks.transfer --rounds=1 --shrink=1000", 13),
    ],
)
def test_benchmarks_print_every_case(arguments, rows):
    result = support.python("-m", *arguments.split(), cwd=support.ROOT, JAX_PLATFORMS=None)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\| (met|MISSED) \|", result.stdout)) == rows


def test_the_one_command_has_every_benchmark():
    paths = (support.ROOT / "benchmarks").glob("[a-z]*.py")
    programs = {path.stem for path in paths if "\ndef main(" in path.read_text()}
    parts, with_maxtext = (
        {"hosts_program", "maxtext_step"},
        {"fit_rates", "maxtext_plan", "time_accuracy"},
    )
    assert {*NAMES} == programs - parts - with_maxtext
