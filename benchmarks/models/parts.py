"""What the programs have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Devices = Sequence[Any]
Program = jax.stages.Traced
Tree = Any

HEAD = 128
VOCABULARY = 32768


class Grid:
    """A mesh in the order of the devices' ids, and abstract arrays on it."""

    def __init__(self, devices: Devices, **axes: int) -> None:
        ordered = sorted(devices, key=lambda device: device.id)
        self.mesh = Mesh(np.reshape(ordered, list(axes.values())), tuple(axes))

    def array(self, *shape: int, split: Sequence[Any] = (), dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, P(*split)))

    def pin(self, x: jax.Array, *split: Any) -> Any:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(*split)))


def shardings_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def normalized(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * scale).astype(x.dtype) * gain


def attention_weights(scores: jax.Array, visible: jax.Array) -> jax.Array:
    masked = jnp.where(visible, scores.astype(jnp.float32) * HEAD**-0.5, -1e30)
    return jax.nn.softmax(masked).astype(scores.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -(logs * jax.nn.one_hot(labels, logs.shape[-1])).sum(-1).mean()


def adam_step(
    loss: Callable[..., jax.Array], weights: Tree, batch: Tree, grid: Grid, *, donates: bool = True
) -> Program:
    """Returns an Adam step. Its moments are float32, whatever the weights are."""

    def update(count: jax.Array, weight: jax.Array, first: jax.Array, second: jax.Array) -> Any:
        rate = 1e-3 * (first / (1 - 0.9**count)) / (jnp.sqrt(second / (1 - 0.99**count)) + 1e-8)
        return (weight - rate).astype(weight.dtype)

    def step(state: Tree, batch: Tree) -> Tree:
        weights, first, second, count = state
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        gradients = jax.tree.map(lambda g: g.astype(jnp.float32), gradients)
        first = jax.tree.map(lambda old, g: 0.9 * old + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda old, g: 0.99 * old + 0.01 * g * g, second, gradients)
        count += 1
        weights = jax.tree.map(lambda *leaves: update(count, *leaves), weights, first, second)
        return (weights, first, second, count), value

    moments = jax.tree.map(lambda weight: weight.update(dtype=jnp.float32), weights)
    state = weights, moments, moments, grid.array(dtype=jnp.int32)
    wanted = shardings_of((state, grid.array()))
    return jax.jit(step, out_shardings=wanted, donate_argnums=[0] * donates).trace(state, batch)
