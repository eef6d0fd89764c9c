"""The examples and the benchmarks run, and training computes what the cpu backend does."""

import re

import numpy as np
import pytest

from tests import support

EXAMPLES = support.ROOT / "examples"


def stdout_of(*arguments, **variables):
    result = support.python(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_training_gives_the_cpu_backends_losses_across_a_checkpoint(tmp_path):
    script = EXAMPLES / "train.py"
    assert "pocketpod" not in script.read_text()
    on_pod = stdout_of(
        *("-m", "pocketpod", "run", "--topology", "v5e:4x4"),
        *(script, "--steps=6", "--checkpoints", tmp_path),
        JAX_PLATFORMS=None,
    )
    on_cpu = stdout_of(script, "--steps=6", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="16")
    assert on_pod.startswith("16 x TPU v5 lite, mesh {'slice': 1, 'fsdp': 4, 'tensor': 4}")
    assert (tmp_path / "step_3").is_dir()
    ours, theirs = (np.array(re.findall(r"loss (\S+)", text), float) for text in (on_pod, on_cpu))
    assert len(ours) == 6
    assert (np.diff(ours) < 0).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_compiling_ahead_of_time(tmp_path):
    script, saved = EXAMPLES / "compile_ahead.py", tmp_path / "layer.bin"
    compiled = stdout_of(script, "--topology=v5e:2x2", "--save", saved, JAX_PLATFORMS="cpu")
    assert compiled.startswith("compiled for 4 x TPU v5 lite")
    ran = stdout_of(script, "--load", saved, POCKETPOD_TOPOLOGY="v5e:2x2")
    assert ran == "ran on 4 devices: mean 2.0\n"


def test_listing_meshes():
    lines = stdout_of(EXAMPLES / "meshes.py", "v5p:4x4x4", JAX_PLATFORMS="cpu").splitlines()
    assert lines[0] == "64 devices on 16 hosts"
    refused = [line.partition(":")[0] for line in lines if "refused" in line]
    assert refused == ["(32, 2)", "(8, 8)", "(2, 32)"]


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ("benchmarks.overhead --rounds=1 --calls=2 --batch_size=8", 8),
        ("benchmarks.compile_only --rounds=1 --compared=v5e-4 --largest=v5e-4", 3),
    ],
)
def test_benchmarks_print_every_case(arguments, rows):
    table = stdout_of("-m", *arguments.split(), cwd=support.ROOT, JAX_PLATFORMS=None)
    assert len(re.findall(r"\| (met|MISSED) \|", table)) == rows
