"""Batches of uploads and copies, beside the cpu backend with as many devices."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from benchmarks import measuring
from benchmarks.results import Row, print_table

_ROUNDS = flags.DEFINE_integer("rounds", 15, "How often each case is timed.", lower_bound=1)
_ARRAYS = flags.DEFINE_integer("arrays", 1000, "How many are in a batch.", lower_bound=1)
_MEGABYTES = flags.DEFINE_integer("megabytes", 100, "The replicated array's size.", lower_bound=1)
_SHARDS = flags.DEFINE_integer("shards", 256, "How many devices one device's array goes to.")

_DEVICES = 32


def select_backends(devices: int = _DEVICES) -> None:
    pocketpod.configure(f"v5e-{devices}")
    jax.config.update("jax_num_cpu_devices", devices)


def on(devices: Sequence[Any], *spec: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("x",)), P(*spec))


def small_arrays() -> list[Any]:
    return [np.full((8, 32), i, np.float32) for i in range(_ARRAYS.value)]


def put(batch: list[Any], target: NamedSharding) -> measuring.Round:
    return lambda: measuring.timed(lambda: jax.block_until_ready(jax.device_put(batch, target)))


def from_numpy(devices: Sequence[Any], *spec: str) -> measuring.Round:
    return put(small_arrays(), on(devices[:8], *spec))


def between_meshes(devices: Sequence[Any], *spec: str) -> measuring.Round:
    return put(jax.device_put(small_arrays(), on(devices[:8], *spec)), on(devices[8:16], *spec))


def added_by_replicas(platform: str, megabytes: int) -> float:
    """Measures with an array that is not aligned, since the cpu backend borrows one that is."""
    select_backends()
    sharding = on(jax.devices(platform))
    values = np.ones(megabytes * 250_000 + 1, np.float32)[1:]
    use = jax.jit(lambda x: x.max(), in_shardings=sharding).lower(values).compile()
    before = measuring.megabytes(peak=False)
    use(jax.device_put(values, sharding)).block_until_ready()
    return measuring.megabytes(peak=True) - before


def from_one_device(platform: str, shards: int, rounds: int) -> tuple[float, float]:
    """Returns the CPU seconds of the first put, which may compile, and the later ones' median."""
    select_backends(shards)
    devices = jax.devices(platform)
    x = jax.device_put(np.ones((4 * shards, 1024), np.float32), devices[0])
    rows = on(devices, "x")

    def once() -> float:
        start = time.process_time()
        jax.device_put(x, rows).block_until_ready()
        return time.process_time() - start

    return once(), measuring.medians([once], rounds)[0]


def measure() -> Iterator[Row]:
    cases: dict[str, Callable[..., measuring.Round]] = {
        "from NumPy": from_numpy,
        "between meshes": between_meshes,
    }
    for case, prepare in cases.items():
        for how, spec in (("sharded", ("x",)), ("replicated", ())):
            sides = [prepare(jax.devices(platform), *spec) for platform in ("pocketpod", "cpu")]
            ours, cpu = measuring.medians(sides, _ROUNDS.value)
            yield Row(f"{_ARRAYS.value:,} {how} arrays {case}", "ms", ours * 1e3, cpu * 1e3, 1)
    size = _MEGABYTES.value
    ours, cpu = (measuring.in_new_process(added_by_replicas, p, size) for p in ("pocketpod", "cpu"))
    case = f"{size} MB replicated on {_DEVICES} and used (cpu backend: {cpu:.0f} MB)"
    yield Row(case, "MB", ours, None, 1.5 * size)
    (first, later), (cpu_first, cpu_later) = (
        measuring.in_new_process(from_one_device, platform, _SHARDS.value, _ROUNDS.value)
        for platform in ("pocketpod", "cpu")
    )
    case = f"From one device to {_SHARDS.value}"
    yield Row(f"{case}, the first time", "CPU ms", first * 1e3, cpu_first * 1e3, 0.1)
    yield Row(f"{case}, later", "CPU ms", later * 1e3, cpu_later * 1e3, 0.1)


def main(_: Sequence[str]) -> None:
    select_backends()
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
