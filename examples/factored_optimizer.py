"""Trains with a factored second moment, whose state is sharded without naming a sharding.

For each matrix, the optimizer keeps a vector of row means and one of column means, as Adafactor
does. `shard_alike` gives each vector the sharding of the dimension that it belongs to.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod

WIDTH, HIDDEN, BATCH, STEPS = 64, 256, 128, 5

Weights = dict[str, jax.Array]


class Moments(NamedTuple):
    rows: Weights
    columns: Weights


def tie(weights: Weights, moments: Moments) -> Moments:
    _, rows, columns = pocketpod.shard_alike(weights, *moments, dims="i j, i, j")
    return Moments(rows, columns)


@jax.jit
def initialize(weights: Weights) -> Moments:
    """Zeros depend on nothing, so without the tie every device would hold all of them."""
    rows, columns = ({k: jnp.zeros(w.shape[dim]) for k, w in weights.items()} for dim in (0, 1))
    return tie(weights, Moments(rows, columns))


def loss_of(weights: Weights, x: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.gelu(x @ weights["up"]) @ weights["down"] - jnp.sin(x)).mean()


@jax.jit
def step(weights: Weights, moments: Moments, x: jax.Array) -> tuple[Weights, Moments, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    updated, after = {}, Moments({}, {})
    for name, gradient in gradients.items():
        squares = jnp.square(gradient) + 1e-30
        rows = after.rows[name] = 0.8 * moments.rows[name] + 0.2 * squares.mean(1)
        columns = after.columns[name] = 0.8 * moments.columns[name] + 0.2 * squares.mean(0)
        scale = jax.lax.rsqrt(jnp.outer(rows, columns) / rows.mean())
        updated[name] = weights[name] - 1e-3 * gradient * scale
    weights, updated = pocketpod.shard_alike(weights, updated)
    return updated, tie(weights, after), loss


def main() -> None:
    tensor = math.gcd(jax.device_count(), 4)
    shape = (jax.device_count() // tensor, tensor)
    mesh = jax.make_mesh(shape, ("fsdp", "tensor"), (AxisType.Auto,) * 2)

    def normal(seed: int, shape: tuple[int, int], spec: P) -> jax.Array:
        values = jax.random.normal(jax.random.key(seed), shape) / math.sqrt(shape[0])
        return jax.device_put(values, NamedSharding(mesh, spec))  # type: ignore[no-any-return]

    weights = {
        "up": normal(0, (WIDTH, HIDDEN), P("fsdp", "tensor")),
        "down": normal(1, (HIDDEN, WIDTH), P("tensor", "fsdp")),
    }
    x = 10 * normal(2, (BATCH, WIDTH), P("fsdp"))
    moments = initialize(weights)
    for name, weight in weights.items():
        rows, columns = (vectors[name].sharding.spec for vectors in moments)
        print(f"{name}: {weight.sharding.spec}, rows {rows}, columns {columns}")  # type: ignore[attr-defined]
    for i in range(STEPS):
        weights, moments, loss = step(weights, moments, x)
        print(f"step {i} loss {loss:.6f}")


if __name__ == "__main__":
    main()
