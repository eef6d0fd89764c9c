"""The examples run, and training computes what the cpu backend does."""

import re
import textwrap

import numpy as np
import pytest

from tests import jobs, support

EXAMPLES = support.ROOT / "examples"
TRAIN = EXAMPLES / "train.py"
FLOAT32 = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def stdout_of(*arguments, **variables):
    result = support.python(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses_in(text):
    return np.array(re.findall(r"loss (\S+)", text), float)


@pytest.fixture(scope="module")
def cpu_losses():
    """Returns the losses of a run on one cpu device, without a checkpoint."""
    losses = losses_in(stdout_of(TRAIN, "--steps=4", "--save-at=-1", JAX_PLATFORMS="cpu"))
    assert len(losses) == 4
    assert (np.diff(losses) < 0).all()
    return losses


@pytest.mark.parametrize(
    ("pod", "mesh", "save_at"),
    [
        ("--topology v5e:4x4", "{'slice': 1, 'fsdp': 4, 'tensor': 4}", 2),
        ("--topology v5e:16x16", "{'slice': 1, 'fsdp': 64, 'tensor': 4}", 2),
        ("--topology v5e:16x16 --slices 2", "{'slice': 2, 'fsdp': 64, 'tensor': 4}", -1),
    ],
)
def test_training_gives_the_cpu_backends_losses(tmp_path, cpu_losses, pod, mesh, save_at):
    assert "pocketpod" not in TRAIN.read_text()
    printed = stdout_of(
        *("-m", "pocketpod", "run", *pod.split()),
        *(TRAIN, "--steps=4", f"--save-at={save_at}", "--checkpoints", tmp_path),
        JAX_PLATFORMS=None,
        **FLOAT32,
    )
    assert f"x TPU v5 lite, mesh {mesh}" in printed
    assert (tmp_path / "step_2").is_dir() == (save_at == 2)
    np.testing.assert_allclose(losses_in(printed), cpu_losses, rtol=1e-5)


def test_training_on_four_hosts_in_a_tpus_precision_gives_nearly_the_same_losses(cpu_losses):
    result = jobs.run(TRAIN, "--steps=4", pod="v5e:4x4", hosts=4)
    assert result.returncode == 0, result.stderr
    for host in range(4):
        printed = "\n".join(jobs.lines_of(host, result.stdout))
        assert "saved and restored" in printed
        assert 1e-6 < abs(losses_in(printed) / cpu_losses - 1).max() < 1e-3


def test_hosts_that_each_load_their_rows_learn_what_one_device_does():
    script = EXAMPLES / "colocated_loader.py"
    on_one_cpu = losses_in(stdout_of(script, JAX_PLATFORMS="cpu"))
    assert on_one_cpu[-1] < on_one_cpu[0] / 100
    np.testing.assert_allclose(losses_in(jobs.run(script).stdout), on_one_cpu, rtol=1e-4)


def test_compiling_ahead_of_time(tmp_path):
    script, saved = EXAMPLES / "compile_ahead.py", tmp_path / "layer.bin"
    compiled = stdout_of(script, "--topology=v5e:2x2", "--save", saved, JAX_PLATFORMS="cpu")
    assert compiled.startswith("compiled for 4 x TPU v5 lite")
    ran = stdout_of(script, "--load", saved, POCKETPOD_TOPOLOGY="v5e:2x2")
    assert ran == "ran on 4 devices: mean 2.0\n"


def test_the_factored_optimizer_shards_its_state_and_learns():
    script = EXAMPLES / "factored_optimizer.py"
    printed = stdout_of(script, POCKETPOD_TOPOLOGY="v5e:4x8", PYTHONWARNINGS="error")
    assert "up: P('fsdp', 'tensor'), rows P('fsdp',), columns P('tensor',)" in printed
    assert "down: P('tensor', 'fsdp'), rows P('tensor',), columns P('fsdp',)" in printed
    on_one_cpu = losses_in(stdout_of(script, JAX_PLATFORMS="cpu"))
    assert on_one_cpu[-1] < on_one_cpu[0]
    np.testing.assert_allclose(losses_in(printed), on_one_cpu, rtol=1e-4)


def test_the_sampler_gets_each_version_of_the_trainers_weights():
    lines = stdout_of(
        EXAMPLES / "trainer_and_sampler.py", POCKETPOD_TOPOLOGY="v5e:4x8"
    ).splitlines()
    trainer, sampler = (
        losses_in("\n".join(line for line in lines if line.startswith(start)))
        for start in ("trainer on 32", "sampler on 4")
    )
    assert len(set(trainer)) == 3
    np.testing.assert_allclose(sampler, trainer, rtol=1e-4)


def test_a_70b_model_runs_dry_in_under_2_gb():
    code = """
        import resource, runpy, sys
        runpy.run_path(sys.argv.pop(), run_name="__main__")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    """
    pod = {"POCKETPOD_TOPOLOGY": "v5p:4x4x8", "POCKETPOD_MODE": "dry"}
    result = support.python("-c", textwrap.dedent(code), EXAMPLES / "train_70b.py", **pod)
    size, *steps, hbm, resident = result.stdout.splitlines()
    assert size == "70.6 billion parameters on 128 x TPU v5"
    assert steps == [f"step {i}: rate {3 * i}.0e-06, loss 0.000" for i in (1, 2, 3)]
    # Weights, two moments and gradients in float32, and each layer's input in bfloat16.
    least = (70.6e9 * 16 + 80 * 128 * 4096 * 8192 * 2) / 128 / 2**30
    assert least < float(re.fullmatch(r"peak HBM (\S+) GiB of 95.7 GiB", hbm)[1]) < 95.7
    assert int(resident) < 2e9
    assert result.stderr.count("DryRunWarning") == 1
    assert "DRY RUN" in result.stderr.splitlines()[0]
    assert "DRY RUN" in result.stderr.splitlines()[-1]


def test_a_70b_model_fails_on_a_small_pod_because_of_its_state():
    pod = {"POCKETPOD_TOPOLOGY": "v5e:4x4", "POCKETPOD_MODE": "dry"}
    result = support.python(EXAMPLES / "train_70b.py", **pod)
    assert result.returncode == 1
    assert "RESOURCE_EXHAUSTED: jit_initialize needs about 49." in result.stderr
    assert re.search(r"4.4 GiB +f32\[80,8192,28672\] +output .*split 1x4x4", result.stderr)


def test_a_plan_for_the_70b_model_prefers_fsdp_and_knows_what_is_too_big():
    lines = stdout_of(EXAMPLES / "plan_70b.py", "v6e-256", JAX_PLATFORMS="cpu").splitlines()
    assert " of 6 candidates " in lines[0]
    assert "fsdp:256,tensor:1" in lines[2].split()
    # With 16 ways of FSDP, the 80 layers' inputs alone take 80 GiB for a batch of 256.
    assert ["too big" in line for line in lines if "fsdp:16," in line] == [True, True]


def test_the_readmes_plan_finds_room_for_the_70b_script_on_one_of_two_pods():
    flags = "-q", "--topology", "v5p-256,v6e-256", "--work", "256*4096"
    printed = stdout_of("-m", "pocketpod", "plan", *flags, EXAMPLES / "train_70b.py", "--batch=256")
    assert re.search(r"1 +\* +v5p-256 +58\.\dk +18 s", printed)
    assert re.search(r"2 +v6e-256 +too big: jit_train_step needs 3\d\.\d GiB", printed)


def test_listing_meshes():
    lines = stdout_of(EXAMPLES / "meshes.py", "v5p:4x4x4", JAX_PLATFORMS="cpu").splitlines()
    assert lines[0] == "64 devices on 16 hosts"
    refused = [line.partition(":")[0] for line in lines if "refused" in line]
    assert refused == ["(32, 2)", "(8, 8)", "(2, 32)"]


def test_three_mistakes_in_a_kernel_are_caught_which_the_interpreter_forgives():
    printed = stdout_of(EXAMPLES / "kernel_mistakes.py", POCKETPOD_TOPOLOGY="v5e-4")
    too_large, revisited, early, right = printed.split("\n\n")
    assert printed.count("With interpret=True it is right: True") == 4
    assert "needs at least 18.5 MiB of VMEM" in too_large
    assert "revisits block (0, 0) of out_ref" in revisited
    assert "reads y_ref" in early
    assert right.endswith("Here it is right: True\n")
