"""Hosts that something other than `pocketpod run` has started."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import jobs, support

POD = {"POCKETPOD_TOPOLOGY": "v5e:2x2", "POCKETPOD_SLICES": "2"}
BY_HAND = "import sys, jax; jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))\n"
WORK = """
    moved = jax.device_put(spread(np.arange(1 << 18), over(0)), over(1))
    print(host, x.sum(), [int(shard.data[-1]) for shard in moved.addressable_shards[-1:]])
"""
RESULTS = ["0 2016.0 []", "1 2016.0 [262143]"]


def by_hand(folder, code, second=None):
    """Runs two hosts on loopback and returns their results. `second` has host 1's own variables."""
    script, address = jobs.script(folder, code, BY_HAND + jobs.PRELUDE), loopback()
    variables = POD | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = [
        support.start(script, address, i, **variables | (own or {}))
        for i, own in enumerate((None, second))
    ]
    return list(map(support.finish, hosts))


def printed(*results):
    return sorted("".join(result.stdout for result in results).splitlines())


def loopback():
    return f"127.0.0.1:{support.free_port()}"


def find_mpirun():
    """Returns the path of mpirun. Under Bazel, a file holds Open MPI's prefix."""
    if prefix := os.environ.get("OPEN_MPI_PREFIX_FILE"):
        return Path(Path(prefix).read_text(), "bin/mpirun")
    return shutil.which("mpirun") or pytest.skip("Open MPI is not installed.")


def test_under_mpirun(tmp_path):
    script = jobs.script(tmp_path, WORK, jobs.INITIALIZED)
    flags = (
        "-n 2 --allow-run-as-root --oversubscribe --mca plm isolated --mca oob_tcp_if_include lo"
    )
    address = loopback()
    result = support.python(
        script,
        command=(find_mpirun(), *flags.split(), sys.executable),
        JAX_COORDINATOR_PORT=address.split(":")[1],
        JAX_COORDINATOR_BIND_ADDRESS=address,
        **POD,
    )
    assert result.returncode == 0, result.stderr
    assert printed(result) == RESULTS


def test_under_slurms_variables_with_a_process_for_each_chip(tmp_path):
    script = jobs.script(tmp_path, WORK, jobs.INITIALIZED)
    address = loopback()
    job = {
        "POCKETPOD_TOPOLOGY": "v5e:1x2",
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": address.split(":")[1],
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    tasks = [support.start(script, SLURM_PROCID=i, SLURM_LOCALID=i, **job) for i in "01"]
    assert printed(*map(support.finish, tasks)) == RESULTS


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
def test_across_two_network_namespaces(tmp_path, two_namespaces, mode):
    script = jobs.script(tmp_path, WORK, BY_HAND + jobs.PRELUDE)
    pod = POD | {"POCKETPOD_MODE": mode}
    # The coordinator's machine often knows itself only as loopback.
    hosts = [
        support.start(script, f"{ip}:5000", i, command=two_namespaces[i], **pod)
        for i, ip in enumerate(("127.0.0.1", "10.9.0.1"))
    ]
    results = list(map(support.finish, hosts))
    assert printed(*results) == RESULTS, results
    assert [result.returncode for result in results] == [0, 0]


def test_hosts_that_disagree_on_the_topology_are_all_told_at_start_up(tmp_path):
    for result in by_hand(
        tmp_path, WORK, {"POCKETPOD_TOPOLOGY": "v5e:2x4", "POCKETPOD_SLICES": "1"}
    ):
        assert result.returncode == 1
        assert "topology: 2 slices of v5e:2x2 on host 0; v5e:2x4 on host 1." in result.stderr


def test_when_one_raises_the_other_ends_without_a_launcher(tmp_path):
    code = """
        x.sum().block_until_ready()
        assert host == 0, "bad shard"
        time.sleep(600)
    """
    waiting, raising = by_hand(tmp_path, code)
    assert (waiting.returncode, raising.returncode) == (1, 1)
    assert "pocketpod: Host 1 has crashed or was killed" in waiting.stderr
    assert raising.stderr.endswith("AssertionError: bad shard\n")
