"""What each host of the jobs in many_hosts.py runs."""

import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from benchmarks import transformer

STEPS = {"transformer": 10, "tiny": 200}


def from_hosts(values: Any, spec: jax.P) -> jax.Array:
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), spec)
    return spread(values, sharding)


def spread(values: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(values.shape, sharding, np.asarray(values).__getitem__)


def tiny_step(weights: jax.Array, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(batch @ w).mean())(weights)
    return weights - 0.1 * gradient, loss


def time_steps(model: str) -> None:
    """Prints the CPU time of all hosts for a step, with its batch's upload and its loss's read."""
    step: Callable[[Any, jax.Array], Any]
    if model == "tiny":
        step = jax.jit(tiny_step, donate_argnums=0)
        state = from_hosts(np.ones((64, 64), np.float32), jax.P())
        batch = np.ones((jax.device_count(), 64), np.float32)
        by_row = from_hosts(batch, jax.P("x")).sharding
    else:
        workload = transformer.Workload(jax.devices(), "dp", jax.device_count())
        (first, batch), (shardings, by_row) = workload.inputs(), workload.shardings
        step, state = workload.lower().compile(), jax.tree.map(spread, first, shardings)
    for count in (2, STEPS[model]):
        start = time.process_time()
        for _ in range(count):
            state, loss = step(state, spread(batch, by_row))
            float(loss)
        seconds = (time.process_time() - start) / count
    print("step", multihost_utils.process_allgather(np.float32(seconds)).sum())


def fail(x: jax.Array, fault: str) -> None:
    for _ in range(2):
        x.sum().block_until_ready(), x.max().block_until_ready()
    if jax.process_index() == 1:
        print("fault", time.time(), flush=True)
        if fault != "divergence":
            os.kill(os.getpid(), signal.Signals[fault])
        x.max().block_until_ready()
    x.sum().block_until_ready()


if __name__ == "__main__":
    if (case := sys.argv[1]) in STEPS:
        time_steps(case)
    elif case == "small":
        print(from_hosts(np.arange(jax.device_count()), jax.P("x")).sum())
    else:
        fail(from_hosts(np.arange(jax.device_count()), jax.P("x")), case)
