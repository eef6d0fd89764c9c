"""Folded programs on large pods, beside the cpu backend.

Each side of a comparison has a process of its own, so that its peak memory is its own. The
processes stay alive together and take turns.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import psutil
from absl import app, flags
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from benchmarks import measuring, transformer
from benchmarks.results import Row, print_table

_ROUNDS = flags.DEFINE_integer("rounds", 5, "How often each case is timed.", lower_bound=1)
_CASES = flags.DEFINE_list(
    "cases", ["large", "gradients", "dp", "ring", "largest"], "Which ones to run."
)
_DEVICES = flags.DEFINE_integer("devices", None, "For a trial: this many in every case.")

_POD = "v5p:16x20x28"
_RING_STEPS = 32
_LAYERS, _WIDTH, _HIDDEN, _ROWS_PER_SEQUENCE = 3, 512, 2048, 2
# For each way to differentiate the MLP, the most devices that split its hidden units.
_GRADIENTS = {"grad_dp": 1, "grad_tp": 1024, "grad_dp_tp": 8, "scaled": 1}


@dataclasses.dataclass(frozen=True)
class Side:
    platform: str
    devices: int
    work: str
    """A strategy of the transformer's, one of `_GRADIENTS`, or "ring"."""
    batch_size: int = 1024


@dataclasses.dataclass(frozen=True)
class Outcome:
    seconds: float
    megabytes: float
    threads: int
    losses: Sequence[float]


def training(devices: Sequence[Any], side: Side) -> Iterator[Any]:
    workload = transformer.Workload(devices, side.work, side.batch_size)
    # At the highest precision both backends do the same arithmetic, so their losses must agree.
    with jax.default_matmul_precision("highest"):
        step = workload.lower().compile()
    state, tokens = jax.device_put(workload.inputs(), workload.shardings)
    while True:
        state, loss = jax.block_until_ready(step(state, tokens))
        yield loss


def _mlp_loss(weights: Any, x: jax.Array, total: Callable[[Any], Any] = lambda y: y) -> Any:
    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        return x + total(jax.nn.gelu(x @ weights[0]) @ weights[1]), None

    return (jax.lax.scan(layer, x, weights)[0] ** 2).mean()


def _mapped_gradient(mesh: Mesh, specs: Any, work: str) -> Any:
    """`scaled` weighs each device's gradient before the psum. The others have `grad` outside."""
    own_loss = functools.partial(_mlp_loss, total=lambda y: jax.lax.psum(y, "tensor"))
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs)

    def mean_loss(weights: Any, x: jax.Array) -> Any:
        return jax.lax.pmean(own_loss(weights, x), "data")

    def scaled(weights: Any, x: jax.Array) -> Any:
        count = (x != 0).any(1).sum()
        share = count / jax.lax.psum(count, "data")
        own = jax.value_and_grad(own_loss)(jax.lax.pcast(weights, "data", to="varying"), x)
        return jax.lax.psum(jax.tree.map(lambda term: term * share, own), "data")

    if work == "scaled":
        return mapped(scaled, out_specs=(P(), specs[0]))
    return jax.value_and_grad(mapped(mean_loss, out_specs=P()))


def descent(devices: Sequence[Any], side: Side) -> Iterator[Any]:
    """Trains a residual MLP by gradient descent. One device does so without a shard_map."""
    tensor = min(_GRADIENTS[side.work], len(devices))
    mesh = Mesh(np.reshape(np.array(devices), (-1, tensor)), ("data", "tensor"))
    specs = (P(None, None, "tensor"), P(None, "tensor")), P("data")
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    gradient = jax.value_and_grad(_mlp_loss)
    if len(devices) > 1:
        gradient = _mapped_gradient(mesh, specs, side.work)

    def update(weights: Any, x: jax.Array) -> Any:
        loss, gradients = gradient(weights, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), loss

    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    first = normal((_LAYERS, _WIDTH, _HIDDEN)) / 50, normal((_LAYERS, _HIDDEN, _WIDTH)) / 50
    batch = normal((side.batch_size * _ROWS_PER_SEQUENCE, _WIDTH))
    weights, x = jax.device_put((first, batch), shardings)
    with jax.default_matmul_precision("highest"):
        step = jax.jit(update, donate_argnums=0).lower(weights, x).compile()
    while True:
        weights, loss = jax.block_until_ready(step(weights, x))
        yield loss


def ring(devices: Sequence[Any]) -> Iterator[Any]:
    """Each device passes a block on and adds what it gets, as ring attention does."""
    mesh = Mesh(np.array(devices), ("x",))
    pairs = [(i, (i + 1) % len(devices)) for i in range(len(devices))]

    def step(carried: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, None]:
        block = jax.lax.ppermute(carried[0], "x", pairs)
        return (block, carried[1] + block), None

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def program(x: jax.Array) -> Any:
        return jax.lax.scan(step, (x, x), length=_RING_STEPS)[0][1]

    x = jax.device_put(np.ones((len(devices), 128), np.float32), NamedSharding(mesh, P("x")))
    while True:
        yield program(x).block_until_ready().addressable_data(0)


@functools.cache
def _started(side: Side) -> tuple[Iterator[Any], list[float]]:
    if side.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", side.devices)
    else:
        pocketpod.configure(_smallest_pod(side.devices))
    devices = jax.devices()[: side.devices]
    if side.work == "ring":
        return ring(devices), []
    return (descent if side.work in _GRADIENTS else training)(devices, side), []


def _smallest_pod(devices: int) -> str:
    return "v5e:16x16" if devices <= 256 else "v5p:8x8x16" if devices <= 1024 else _POD


def _advance(side: Side) -> float:
    steps, results = _started(side)
    return measuring.timed(lambda: results.append(next(steps)))


def _finish(side: Side, seconds: float) -> Outcome:
    losses = [float(np.mean(result)) for result in _started(side)[1]]
    return Outcome(seconds, measuring.megabytes(peak=True), psutil.Process().num_threads(), losses)


def run(*sides: Side) -> list[Outcome]:
    if count := _DEVICES.value:
        sides = tuple(Side(s.platform, min(s.devices, count), s.work, count) for s in sides)
    with contextlib.ExitStack() as stack:
        pairs = [(stack.enter_context(measuring.new_process()), side) for side in sides]
        turns = [lambda p=p, side=side: p.submit(_advance, side).result() for p, side in pairs]
        seconds = measuring.medians(turns, _ROUNDS.value)
        return [p.submit(_finish, s, t).result() for (p, s), t in zip(pairs, seconds, strict=True)]


def compare(case: str, ours: Outcome, base: Outcome, time: float, memory: float) -> Iterator[Row]:
    yield Row(f"{case}: time", "s", ours.seconds, base.seconds, time)
    yield Row(f"{case}: peak memory", "MB", ours.megabytes, base.megabytes, memory)


def against_one_device(limits: Mapping[str, float]) -> Iterator[Row]:
    baseline = Side("cpu", 1, next(iter(limits)))
    one, *folded = run(baseline, *(Side("pocketpod", 1024, work) for work in limits))
    for (work, limit), ours in zip(limits.items(), folded, strict=True):
        case = f"`{work}` on 1,024 against one"
        yield from compare(case, ours, one, limit, limit)
        error = float(np.abs(np.divide(ours.losses, one.losses) - 1).max())
        yield Row(f"{case}: error of the losses", "ppm", error * 1e6, None, 10)
        yield Row(f"{case}: threads", "", ours.threads, None, 99)


def measure() -> Iterator[Row]:
    if "large" in _CASES.value:
        yield from against_one_device({"dp": 1.5, "fsdp_tp": 1.5, "shmap": 4})
    if "gradients" in _CASES.value:
        yield from against_one_device(dict.fromkeys(_GRADIENTS, 1.5))
    if "dp" in _CASES.value:
        ours, cpu = run(Side("pocketpod", 64, "dp"), Side("cpu", 64, "dp"))
        yield from compare("`dp` on 64", ours, cpu, 1 / 1.4, 1 / 3)
    if "ring" in _CASES.value:
        ours, cpu = run(Side("pocketpod", 256, "ring"), Side("cpu", 256, "ring"))
        np.testing.assert_array_equal(ours.losses, cpu.losses)
        yield Row("32 `ppermute`s on 256", "ms", ours.seconds * 1e3, cpu.seconds * 1e3, 1 / 30)
    if "largest" in _CASES.value:
        ours, one = run(Side("pocketpod", 8960, "dp", 8960), Side("cpu", 1, "dp", 8960))
        yield from compare("`dp` on 8,960 against one", ours, one, 1.5, 1.5)
        large, small = run(*(Side("pocketpod", n, "dp", batch_size=n) for n in (8960, 1120)))
        yield from compare("`dp` on 8,960 against our 1,120", large, small, 8, 8)


def main(_: Sequence[str]) -> None:
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
