"""Compiling the transformer step for pods that are not attached, beside the cpu backend.

Each compile has a fresh process, so that its peak memory is its own.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from absl import app, flags
from jax.experimental import topologies

from benchmarks import measuring, transformer
from benchmarks.results import Row, print_table
from pocketpod import topology

_COMPARED = flags.DEFINE_string(
    "compared", "v5p:8x8x16", "The pod to compare with the cpu backend."
)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "How often each compile is timed.", lower_bound=1)
_LARGEST = flags.DEFINE_string("largest", "v5p:16x20x28", "The pod whose memory is measured.")


class Cost(NamedTuple):
    seconds: float
    peak_gigabytes: float


def compile_step(platform: str, name: str, strategy: str) -> Cost:
    count = len(topology.describe(name).sites)
    jax.config.update("jax_platforms", "cpu")
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", count)
        devices = jax.devices()
    else:
        devices = topologies.get_topology_desc(name, platform).devices
    lowered = transformer.Workload(devices, strategy, batch_size=count).lower()
    return Cost(measuring.timed(lowered.compile), measuring.megabytes(peak=True) / 1e3)


def in_new_process(platform: str, name: str, strategy: str) -> Cost:
    return measuring.in_new_process(compile_step, platform, name, strategy)


def measure() -> Iterator[Row]:
    for strategy in ("dp", "fsdp_tp"):
        rounds = [
            [in_new_process(p, _COMPARED.value, strategy).seconds for p in ("pocketpod", "cpu")]
            for _ in range(_ROUNDS.value)
        ]
        ours, cpu = map(statistics.median, zip(*rounds, strict=True))
        yield Row(f"compile `{strategy}`, {_COMPARED.value}", "s", ours, cpu, 0.2)
    # The weights are too small to be split over that many devices.
    largest = in_new_process("pocketpod", _LARGEST.value, "dp")
    case = f"peak memory of `dp`, {_LARGEST.value} ({largest.seconds:.1f} s)"
    yield Row(case, "GB", largest.peak_gigabytes, None, 1)


def main(_: Sequence[str]) -> None:
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
