"""The time and memory of an Orbax restore in a dry run, beside those of a real one."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from absl import app, flags

import pocketpod
from benchmarks import measuring
from benchmarks.results import Row, print_table

_MEBIBYTES = flags.DEFINE_integer("mebibytes", 1024, "The checkpoint's size.", lower_bound=1)

_COLUMNS = 1024
_ARRAY_MEBIBYTES = (256, 32)
"""The first size is above the dry limit, and the second is within it."""


def target(mode: str, count: int, mebibytes: int) -> Any:
    pocketpod.configure("v5e-16", mode=mode)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    shape = (mebibytes * 2**20 // (4 * _COLUMNS), _COLUMNS)
    return {f"w{i}": jax.ShapeDtypeStruct(shape, jnp.float32, sharding=rows) for i in range(count)}


def save(path: str, count: int, mebibytes: int) -> None:
    tree = target("auto", count, mebibytes)
    weight = jax.random.normal(jax.random.key(0), tree["w0"].shape)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, dict.fromkeys(tree, jax.device_put(weight, tree["w0"].sharding)))


def restore(path: str, mode: str, count: int, mebibytes: int) -> tuple[float, float]:
    """Returns the CPU seconds that a restore takes, and the megabytes that it adds."""
    tree = target(mode, count, mebibytes)
    start, before = time.process_time(), measuring.megabytes(peak=False)
    with ocp.StandardCheckpointer() as checkpointer:
        jax.block_until_ready(checkpointer.restore(path, tree))
    return time.process_time() - start, measuring.megabytes(peak=True) - before


def measure() -> Iterator[Row]:
    for size in (min(each, _MEBIBYTES.value) for each in _ARRAY_MEBIBYTES):
        count = _MEBIBYTES.value // size
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/checkpoint"
            measuring.in_new_process(save, path, count, size)
            (seconds, added), (real_seconds, real_added) = (
                measuring.in_new_process(restore, path, mode, count, size)
                for mode in ("dry", "auto")
            )
        case = f"A dry restore of {count} arrays of {size} MiB"
        yield Row(f"{case}, beside a real one", "CPU s", seconds, real_seconds)
        yield Row(f"{case}: added memory (a real one: {real_added:.0f} MB)", "MB", added, None, 200)


def main(_: Sequence[str]) -> None:
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
