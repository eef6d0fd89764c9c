"""The benchmarks' workload: one Adam step of a transformer with 2.9 million parameters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, WIDTH, HIDDEN, HEADS, LAYERS, LENGTH = 1024, 256, 1024, 8, 3, 4

_INTO, _OUT_OF = ("data", "tensor"), ("tensor", "data")
# Each weight's shape, and the mesh axes of its last two dimensions under fsdp_tp.
_WEIGHTS = {
    "embed": ((VOCABULARY, WIDTH), _OUT_OF),
    "unembed": ((WIDTH, VOCABULARY), _INTO),
    "query": ((LAYERS, WIDTH, WIDTH), _INTO),
    "key": ((LAYERS, WIDTH, WIDTH), _INTO),
    "value": ((LAYERS, WIDTH, WIDTH), _INTO),
    "mix": ((LAYERS, WIDTH, WIDTH), _OUT_OF),
    "up": ((LAYERS, WIDTH, HIDDEN), _INTO),
    "down": ((LAYERS, HIDDEN, WIDTH), _OUT_OF),
}

Weights = dict[str, Any]


class State(NamedTuple):
    weights: Weights
    mean: Weights
    variance: Weights
    count: Any


@dataclasses.dataclass(frozen=True)
class Workload:
    devices: Sequence[Any]
    strategy: str
    """`dp`, `fsdp_tp`, or `shmap`, which is `dp` written with a shard_map."""
    batch_size: int = 1024

    @functools.cached_property
    def shardings(self) -> tuple[State, NamedSharding]:
        """Returns the shardings of the state and of the tokens."""
        count = len(self.devices)
        tensor = 1 if self.strategy != "fsdp_tp" or count == 1 else 2 if count <= 8 else 8
        grid = np.reshape(np.array(self.devices), (-1, tensor))
        on_mesh = functools.partial(NamedSharding, Mesh(grid, ("data", "tensor")))

        def split(shape: tuple[int, ...], axes: tuple[str, str]) -> NamedSharding:
            spec = P(*[None] * (len(shape) - 2), *axes)
            return on_mesh(spec if self.strategy == "fsdp_tp" else P())

        weights = {name: split(*entry) for name, entry in _WEIGHTS.items()}
        return State(weights, weights, weights, on_mesh(P())), on_mesh(P("data"))

    def inputs(self) -> tuple[State, Any]:
        """Returns the first state and a batch of tokens, in host memory."""
        random = np.random.default_rng(0)
        weights = {
            name: random.normal(0, 0.02, shape).astype(np.float32)
            for name, (shape, _) in _WEIGHTS.items()
        }
        zeros = jax.tree.map(np.zeros_like, weights)
        tokens = random.integers(VOCABULARY, size=(self.batch_size, LENGTH + 1), dtype=np.int32)
        return State(weights, zeros, zeros, np.float32(0)), tokens

    def lower(self) -> jax.stages.Lowered:
        """Lowers the step, which maps a state and tokens to the next state and the loss."""
        state, tokens = self.shardings
        way = _mapped_gradient if self.strategy == "shmap" else _gradient
        step = jax.jit(
            lambda state, batch: _update(state, *way(state.weights, batch, tokens)),
            in_shardings=(state, tokens),
            out_shardings=(state, state.count),
            donate_argnums=0,
        )
        return step.lower(*jax.eval_shape(self.inputs))


def _normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def _loss(weights: Weights, tokens: jax.Array, pin: Callable[[jax.Array], Any]) -> jax.Array:
    def block(x: jax.Array, layer: Weights) -> tuple[jax.Array, None]:
        query, key, value = (
            (_normalize(x) @ layer[name]).reshape(-1, LENGTH, HEADS, WIDTH // HEADS)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * (WIDTH // HEADS) ** -0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
        attended = jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(x.shape)
        x = pin(x + attended @ layer["mix"])
        return pin(x + jax.nn.gelu(_normalize(x) @ layer["up"]) @ layer["down"]), None

    layers = {name: weight for name, weight in weights.items() if weight.ndim == 3}
    x, _ = jax.lax.scan(block, pin(weights["embed"][tokens[:, :-1]]), layers)
    log_odds = jax.nn.log_softmax(_normalize(x) @ weights["unembed"])
    return -(log_odds * jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).sum(-1).mean()


def _gradient(weights: Weights, tokens: jax.Array, by_batch: NamedSharding) -> Any:
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=by_batch)
    return jax.value_and_grad(_loss)(weights, tokens, pin)


def _mapped_gradient(weights: Weights, tokens: jax.Array, by_batch: NamedSharding) -> Any:
    @jax.shard_map(mesh=by_batch.mesh, in_specs=(P(), by_batch.spec), out_specs=P())
    @jax.value_and_grad
    def mean_loss(weights: Weights, tokens: jax.Array) -> Any:
        return jax.lax.pmean(_loss(weights, tokens, lambda x: x), "data")

    return mean_loss(weights, tokens)


def _update(state: State, loss: jax.Array, gradients: Weights) -> tuple[State, jax.Array]:
    after = State({}, {}, {}, state.count + 1)
    for name, gradient in gradients.items():
        after.mean[name] = 0.9 * state.mean[name] + 0.1 * gradient
        after.variance[name] = 0.99 * state.variance[name] + 0.01 * jnp.square(gradient)
        mean = after.mean[name] / (1 - 0.9**after.count)
        deviation = jnp.sqrt(after.variance[name] / (1 - 0.99**after.count))
        after.weights[name] = state.weights[name] - 1e-3 * mean / (deviation + 1e-8)
    return after, loss
