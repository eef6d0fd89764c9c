"""Batches of uploads and copies, beside the cpu backend with as many devices."""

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

_DEVICES = 32


def select_backends() -> None:
    pocketpod.configure(f"v5e-{_DEVICES}")
    jax.config.update("jax_num_cpu_devices", _DEVICES)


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


def main(_: Sequence[str]) -> None:
    select_backends()
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
