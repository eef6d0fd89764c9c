"""pocketpod.transfer between two processes, beside JAX's server, a socket and a memory copy."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
from absl import app, flags

from benchmarks import measuring, transfer_hosts
from benchmarks.results import Row, print_table
from benchmarks.transfer_hosts import Load, Reading, Transport

_ROUNDS = flags.DEFINE_integer("rounds", 15, "How often each case is timed.", lower_bound=1)
_SHRINK = flags.DEFINE_integer("shrink", 1, "For a trial: divides all sizes.", lower_bound=1)

LOCAL, TCP, JAX, SOCKET = Transport("auto"), Transport("tcp"), Transport("jax"), Transport("socket")
JAX_HUGE = Transport("jax", huge_pages=True)


class Pair:
    """A sender and a receiver."""

    def __init__(self, transport: Transport, stack: contextlib.ExitStack) -> None:
        self._way = transport
        self._processes = [stack.enter_context(measuring.new_process()) for _ in range(2)]
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if transport.huge_pages else {}
        with mock.patch.dict(os.environ, tunables):
            first, second = self._both(transfer_hosts.call, ["address"], ["address"])
        self._both(transfer_hosts.call, ["connect", second], ["connect", first])

    def _both(self, function: Callable[..., Any], *arguments: Sequence[object]) -> list[Any]:
        pairs = zip(self._processes, arguments, strict=True)
        futures = [process.submit(function, self._way, *own) for process, own in pairs]
        return [future.result() for future in futures]

    def one_way(self, load: Load, reading: Reading = Reading.NONE) -> measuring.Round:
        """Times a transfer, from the moment that both sides start until the arrays are ready."""
        self._both(transfer_hosts.call, ["prepare", load, True], ["prepare", load, False])
        sender, receiver = self._processes

        def once() -> float:
            sent = sender.submit(transfer_hosts.call, self._way, "send")
            received = receiver.submit(transfer_hosts.time_receiving, self._way, reading)
            concurrent.futures.wait([sent, received], return_when="FIRST_EXCEPTION")
            sent.result(0)
            return received.result()

        return once

    def round_trips(self, count: int) -> measuring.Round:
        self._both(transfer_hosts.call, *[["prepare", Load(1, 1), True]] * 2)
        turns = [count, True], [count, False]
        return lambda: float(self._both(transfer_hosts.time_exchanging, *turns)[0])

    def megabytes(self, *, peak: bool) -> Any:
        return np.array(
            [p.submit(transfer_hosts.megabytes, peak).result() for p in self._processes]
        )


def speeds() -> Iterator[Row]:
    large, many = Load(1, (64 << 20) // _SHRINK.value), Load(10_000 // _SHRINK.value, 256)
    with contextlib.ExitStack() as stack:
        pairs = {
            transport: Pair(transport, stack) for transport in (LOCAL, TCP, JAX, JAX_HUGE, SOCKET)
        }

        def medians(make: Callable[[Pair], measuring.Round], *more: measuring.Round) -> list[float]:
            return measuring.medians([*map(make, pairs.values()), *more], _ROUNDS.value)

        def rows(case: str, unit: str, times: Any, gains: dict[Transport, float]) -> Iterator[Row]:
            of = dict(zip(pairs, times, strict=False))
            for transport, gain in gains.items():
                name = f"{case}, {'same machine' if transport == LOCAL else 'forced TCP'}"
                yield Row(name, unit, of[transport], of[JAX], 1 / gain)
            yield Row(f"{case}: JAX's server with huge pages", unit, of[JAX_HUGE], of[JAX])
            yield Row(f"{case}: a bare socket", unit, of[SOCKET], of[JAX])

        values = np.ones(large.elements, np.float32)
        times = np.multiply(
            medians(lambda p: p.one_way(large), lambda: measuring.timed(values.copy)), 1e3
        )
        yield from rows("256 MB", "ms", times, {LOCAL: 4, TCP: 2})
        yield Row("256 MB: a memory copy", "ms", times[-1], times[2])
        for case, reading in (
            ("256 MB, read before it is dropped", Reading.UNTIMED),
            ("256 MB, with the time to read it", Reading.TIMED),
        ):
            one_way = functools.partial(Pair.one_way, load=large, reading=reading)
            yield from rows(case, "ms", np.multiply(medians(one_way), 1e3), {LOCAL: 4, TCP: 2})
        times = np.multiply(medians(lambda pair: pair.one_way(many)), 1e3)
        yield from rows("10,000 x 1 KB", "ms", times, {LOCAL: 2.5, TCP: 2.5})
        times = np.multiply(medians(lambda pair: pair.round_trips(1 + 300 // _SHRINK.value)), 1e6)
        yield from rows("4 bytes there and back", "µs", times, {LOCAL: 1.5, TCP: 1.5})


def memory() -> Iterator[Row]:
    for megabytes in (256, 2560):
        with contextlib.ExitStack() as stack:
            pair = Pair(LOCAL, stack)
            load = Load(megabytes // 64, (16 << 20) // _SHRINK.value)
            once = pair.one_way(load)
            before = pair.megabytes(peak=True)
            once()
            arrays = np.array([0, load.arrays * load.elements * 4 / 1e6])
            extra = (pair.megabytes(peak=True) - before - arrays).max()
            yield Row(f"Memory beyond the arrays, for {megabytes:,} MB", "MB", extra, None, 64)
    with contextlib.ExitStack() as stack:
        pair = Pair(LOCAL, stack)
        pair.round_trips(100)()
        before = pair.megabytes(peak=False)
        pair.round_trips(10_000 // _SHRINK.value)()
        growth = (pair.megabytes(peak=False) - before).max()
        yield Row("Growth over 10,000 transfers each transport", "MB", growth, None, 4)


def main(_: Sequence[str]) -> None:
    print_table(row for part in (speeds, memory) for row in part())


if __name__ == "__main__":
    app.run(main)
