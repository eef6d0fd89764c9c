"""Whether memory, threads and file descriptors stay flat over a long run."""

import argparse
import ctypes
import dataclasses
import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil

import pocketpod
from benchmarks import measuring
from benchmarks.results import Row, print_table

Work = Callable[[int], None]
"""Does the i-th round, and checks its result."""


@dataclasses.dataclass(frozen=True)
class Growth:
    megabytes: float
    threads: int
    files: int
    hbm_bytes: int


def _sharded(values: Any) -> Any:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("x")))


def steps() -> Work:
    """Returns steps with a new batch, a collective, a donation, and now and then a read."""
    state = _sharded(np.zeros((8, 256), np.int32))
    step = jax.jit(lambda x, batch: (x + batch.min(), x.max()), donate_argnums=0)

    def work(i: int) -> None:
        nonlocal state
        state, before = step(state, np.ones(8, np.int32))
        if i % 100 == 0 and before != i:
            raise AssertionError(f"Step {i} saw {before}.")

    return work


def transfers() -> Work:
    offering, pulling = (
        pocketpod.transfer.start_transfer_server(jax.devices()[0].client, transport="tcp")
        for _ in range(2)
    )
    connection = pulling.connect(offering.address())

    def work(i: int) -> None:
        x = _sharded(np.full((8, 256), i, np.int32))
        offering.await_pull(i, x)
        pulled = connection.pull(i, jax.ShapeDtypeStruct.like(x), timeout=60)
        np.testing.assert_array_equal(jax.device_put(pulled, jax.devices()[i % 8]), i)

    return work


def compiles() -> Work:
    x = _sharded(np.ones((8, 256), np.int32))

    def work(i: int) -> None:
        np.testing.assert_array_equal(jax.jit(lambda x: (x * i).max())(x), i)

    return work


_CASES = {
    "steps": (steps, 100_000, ("spmd", "fold")),
    "transfers": (transfers, 10_000, ("spmd",)),
    "compiles": (compiles, 500, ("spmd", "fold", "cpu")),
}


def growth(kind: Callable[[], Work], rounds: int, mode: str) -> Growth:
    """Measures over `rounds`, after half as many have filled the caches. `mode` may be "cpu"."""
    if mode == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
    else:
        pocketpod.configure("v5e-8", mode=mode)
    work, levels = kind(), []
    for numbers in (range(rounds // 2), range(rounds // 2, rounds // 2 + rounds)):
        for i in numbers:
            work(i)
        levels.append(_levels())
    return Growth(*(after - before for before, after in zip(*levels, strict=True)))


def _levels() -> tuple[Any, ...]:
    jax.block_until_ready(jax.live_arrays())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    hbm = sum((device.memory_stats() or {}).get("bytes_in_use", 0) for device in jax.devices())
    process = psutil.Process()
    memory = process.memory_info()
    megabytes = (memory.rss - memory.shared) / 1e6  # The kernel may drop libraries' shared pages.
    return megabytes, process.num_threads(), process.num_fds(), hbm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a share of the usual rounds")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    flags, rows = parser.parse_args(), []
    for kind, count, modes in (_CASES[name] for name in flags.cases):
        for mode in modes:
            rounds = max(2, round(count * flags.scale))
            grown = measuring.in_new_process(growth, kind, rounds, mode)
            case, is_ours = f"{rounds:,} {kind.__name__}, {mode}", mode != "cpu"
            rows += [
                Row(case, "MB", grown.megabytes, None, 16 if is_ours else None),
                Row(case, "threads", grown.threads, None, 2 if is_ours else None),
                Row(case, "files", grown.files, None, 0 if is_ours else None),
            ]
    print_table(rows)


if __name__ == "__main__":
    main()
