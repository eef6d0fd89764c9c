"""Models with many arrays: a dry random init of an unrolled 70B model, and steps on a large tree.

Each measurement has a fresh process, so that its peak memory is its own.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from benchmarks import measuring
from benchmarks.results import Row, print_table

_LAYERS = flags.DEFINE_integer("layers", 80, "The depth of the model.", lower_bound=1)
_LEAVES = flags.DEFINE_integer("leaves", 500, "How many arrays the tree has.", lower_bound=1)
_DEVICES = flags.DEFINE_integer("devices", 256, "How many devices hold the tree.", lower_bound=1)

# These are the sizes of Llama 3.1 70B.
_WIDTH, _HIDDEN, _KEY_WIDTH, _VOCABULARY = 8192, 28672, 1024, 128256
_MATRICES_OF_A_LAYER = (
    *[(_WIDTH, _WIDTH), (_WIDTH, _KEY_WIDTH)] * 2,
    *[(_WIDTH, _HIDDEN)] * 2,
    (_HIDDEN, _WIDTH),
)
_LEAF_SHAPE = (8, 16)
"""The shape of one shard of a leaf."""
_STEPS = 3

Draw = Callable[[jax.Array, tuple[int, int]], Any]


class InitCost(NamedTuple):
    lowering_seconds: float
    seconds: float
    """The CPU time of the whole init, with its tracing and lowering."""
    peak_gigabytes: float


def plain(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return jax.nn.initializers.he_normal()(key, shape, jnp.bfloat16)


def quantized(key: jax.Array, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Returns integers, and a scale for each column that is small enough to be computed."""
    first, second = jax.random.split(key)
    scales = jax.random.normal(second, shape[1:], jnp.float16) / math.sqrt(shape[0])
    return jax.random.randint(first, shape, -128, 128, jnp.int8), scales


def dry_init(draw: Draw, layers: int) -> InitCost:
    pocketpod.configure("v5e-64", mode="dry")
    columns = NamedSharding(Mesh(jax.devices(), "x"), P(None, "x"))
    shapes = [*_MATRICES_OF_A_LAYER * layers, *[(_VOCABULARY, _WIDTH)] * 2]

    def init(key: jax.Array) -> Any:
        matrices = [*map(draw, jax.random.split(key, len(shapes)), shapes)]
        return matrices, [jnp.ones(_WIDTH, jnp.bfloat16) for _ in range(2 * layers + 1)]

    vectors = columns.update(spec=P())
    each = columns if draw is plain else (columns, vectors)
    key, start = jax.random.key(0), time.process_time()
    lowered = jax.jit(init, out_shardings=([each] * len(shapes), vectors)).lower(key)
    lowering = time.process_time() - start
    jax.block_until_ready(lowered.compile()(key))
    return InitCost(lowering, time.process_time() - start, measuring.megabytes(peak=True) / 1e3)


def steps_on_a_tree(platform: str, leaves: int, devices: int, spec: P) -> float:
    """Returns the peak megabytes of a process that uploads a tree and updates it a few times."""
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", devices)
    else:
        pocketpod.configure(f"v5e-{devices}")
    sharding = NamedSharding(Mesh(jax.devices(platform), "x"), spec)
    shape = (_LEAF_SHAPE[0] * (devices if spec else 1), _LEAF_SHAPE[1])
    tree = [jax.device_put(np.full(shape, i, np.float32), sharding) for i in range(leaves)]
    step = jax.jit(lambda tree: [0.9 * leaf + 1 for leaf in tree], donate_argnums=0)
    for _ in range(_STEPS):
        tree = jax.block_until_ready(step(tree))
    return measuring.megabytes(peak=True)


def measure() -> Iterator[Row]:
    for draw in (plain, quantized):
        cost = measuring.in_new_process(dry_init, draw, _LAYERS.value)
        case = f"A dry init of {_LAYERS.value} {draw.__name__} layers"
        yield Row(f"{case}, beside lowering it", "CPU s", cost.seconds, cost.lowering_seconds, 3)
        yield Row(f"{case}: peak memory", "GB", cost.peak_gigabytes, None, 1.5)
    for how, spec in (("sharded", P("x")), ("replicated", P())):
        ours, cpu = (
            measuring.in_new_process(steps_on_a_tree, platform, _LEAVES.value, _DEVICES.value, spec)
            for platform in ("pocketpod", "cpu")
        )
        case = f"Peak memory of steps on {_LEAVES.value} {how} leaves on {_DEVICES.value} devices"
        yield Row(case, "MB", ours, cpu, 1)


def main(_: Sequence[str]) -> None:
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
