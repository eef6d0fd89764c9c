"""Whole jobs on all hosts of a pod, against one process or as many bare JAX processes."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import maxtext_job
from benchmarks.results import Row, print_table
from pocketpod import topology

EXAMPLES = Path(__file__).parents[1] / "examples"
PROGRAM = ("-m", "benchmarks.many_hosts_program")
BARE = "import jax.numpy as jnp; (jnp.arange(8) + 1).block_until_ready()"
SECONDS_PER_HOST = 0.005
TIMEOUT_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Usage:
    output: str
    errors: str
    cpu_seconds: float
    gigabytes: float
    """The peak of all processes together, in which a page that they share counts once."""
    end: float


def measure(*arguments: object, platforms: str = "", may_fail: bool = False) -> Usage:
    def children_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command, start, peak = [sys.executable, *map(str, arguments)], children_seconds(), 0
    environment = os.environ | {"JAX_PLATFORMS": platforms}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        job = psutil.Popen(command, env=environment, stdout=output, stderr=errors)
        while job.poll() is None:
            # Reading the memory of all hosts is slow, and would delay the news of a failure.
            peak = 0 if may_fail else max(peak, _proportional_bytes(job))
            with contextlib.suppress(psutil.TimeoutExpired):
                job.wait(1)
        output.seek(0), errors.seek(0)
        usage = Usage(
            output.read(), errors.read(), children_seconds() - start, peak / 1e9, time.time()
        )
    if job.returncode and not may_fail:
        raise RuntimeError(usage.errors)
    return usage


def _proportional_bytes(job: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (job, *job.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def launch(pod: str, hosts: int, *arguments: object, may_fail: bool = False) -> Usage:
    run = ("-m", "pocketpod", "run", f"--topology={pod}", *[f"--hosts={hosts}"] * (hosts > 1))
    return measure(*run, *arguments, may_fail=may_fail)


def number_after(word: str, usage: Usage) -> list[float]:
    return [*map(float, re.findall(rf"\b{word} ([\d.]+)", usage.output))]


def start_up(pod: str, hosts: int) -> Iterator[Row]:
    bare = sum(measure("-c", BARE, platforms="cpu").cpu_seconds for _ in range(hosts))
    ours = launch(pod, hosts, *PROGRAM, "small").cpu_seconds
    yield Row(f"A small script on {hosts} hosts", "CPU s", ours, bare, 1 / 3)


def steps(pod: str, hosts: int) -> Iterator[Row]:
    for model in ("transformer", "tiny"):
        one, ours = (number_after("step", launch(pod, n, *PROGRAM, model))[0] for n in (1, hosts))
        case = f"A step of the {model} model on {hosts} hosts"
        yield Row(case, "CPU ms", 1e3 * ours, 1e3 * one, 2 + hosts * SECONDS_PER_HOST / one)


def training(pod: str, hosts: int) -> Iterator[Row]:
    one, ours = (launch(pod, n, EXAMPLES / "train.py") for n in (1, hosts))
    differing = {*number_after("loss", one)} ^ {*number_after("loss", ours)}
    assert "saved and restored" in ours.output, ours.output
    yield Row(f"train.py on {hosts} hosts: losses that differ", "", len(differing), None, 0)
    yield Row("The same: memory", "GB", ours.gigabytes, None, 10)
    yield Row("The same: time", "CPU s", ours.cpu_seconds, one.cpu_seconds)


def dry_run(pod: str, hosts: int) -> Iterator[Row]:
    def run(count: int) -> tuple[Usage, dict[str, object]]:
        with tempfile.TemporaryDirectory() as folder:
            flags = "--mode=dry", f"--report={folder}"
            usage = launch(pod, count, *flags, EXAMPLES / "train_70b.py")
            return usage, json.loads(Path(folder, "report.json").read_text())

    (one, expected), (ours, report) = run(1), run(hosts)
    compared = "outcome", "peak_hbm_bytes", "hbm", "links", "programs", "findings"
    differing = sum(report[key] != expected[key] for key in compared)
    yield Row(f"train_70b.py on {hosts} hosts: report's parts that differ", "", differing, None, 0)
    yield Row("The same: memory", "GB", ours.gigabytes, None, 8)
    yield Row("The same: time", "CPU s", ours.cpu_seconds, one.cpu_seconds)


def faults(pod: str, hosts: int) -> Iterator[Row]:
    def seconds_to_verdict(fault: str, count: int) -> float:
        flags = f"--timeout={TIMEOUT_SECONDS}" if fault == signal.SIGSTOP.name else "--quiet"
        usage = launch(pod, count, flags, *PROGRAM, fault, may_fail=True)
        assert "host 1" in usage.errors.lower(), usage.errors
        return usage.end - number_after("fault", usage)[0]

    for fault in ("SIGKILL", "SIGSTOP", "divergence"):
        ours, few = (seconds_to_verdict(fault, count) for count in (hosts, min(hosts, 4)))
        yield Row(f"From {fault} to the job's end, on {hosts} hosts and on 4", "s", ours, few)


def maxtext(_pod: str, _hosts: int) -> Iterator[Row]:
    def run(*flags: str, with_files: bool) -> Usage:
        with tempfile.TemporaryDirectory() as folder:
            job = maxtext_job.arguments(folder, with_files=with_files)
            usage = launch("v6e-256", 1, "--mode=dry", *flags, *job)
        assert "completed step: 2" in usage.output + usage.errors, usage.errors
        return usage

    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    plain, ours = run(with_files=False), run("--as-host=5", with_files=True)
    case = "MaxText's Llama 3.1 70B as host 5 with files, and whole without them"
    yield Row(f"{case}: time", "CPU s", ours.cpu_seconds, plain.cpu_seconds, 1.3)
    yield Row("The same: memory", "GB", ours.gigabytes, plain.gigabytes, 1.3)


CASES: dict[str, Callable[[str, int], Iterator[Row]]] = {
    case.__name__: case for case in (start_up, steps, training, dry_run, faults, maxtext)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES][:-1])
    parser.add_argument("--pod", default="v5e-256")
    parser.add_argument("--dry-pod", default="v5p:4x4x8")
    flags = parser.parse_args()
    pods = {case: flags.dry_pod if case == "dry_run" else flags.pod for case in flags.cases}
    print_table(
        row
        for case, pod in pods.items()
        for row in CASES[case](pod, topology.describe(pod, 1).hosts)
    )


if __name__ == "__main__":
    main()
