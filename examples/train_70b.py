"""Initializes a transformer with 70 billion parameters, and takes three steps of AdamW.

Nothing in it is scaled down. Its state takes 850 GB, so on a laptop it is for dry mode:

    pocketpod run --topology v5p:4x4x8 --mode dry examples/train_70b.py
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, WIDTH, HIDDEN, LAYERS = 128_256, 8192, 28_672, 80
HEADS, KV_HEADS, HEAD = 64, 8, 128
TENSOR = 4


def dense(features: int, axes: tuple[str, str]) -> nn.Dense:
    initializer = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, kernel_init=initializer)


def widen(x: jax.Array, features: int) -> Any:
    wide = dense(features, ("fsdp", "tensor"))(x)
    return jax.lax.with_sharding_constraint(wide, P("fsdp", None, "tensor"))


def narrow(x: jax.Array) -> Any:
    return jax.lax.with_sharding_constraint(dense(WIDTH, ("tensor", "fsdp"))(x), P("fsdp"))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        normed = nn.RMSNorm(dtype=x.dtype)(x)
        query, key, value = (
            widen(normed, heads * HEAD).reshape(*x.shape[:2], heads, HEAD)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += narrow(attended.reshape(x.shape))
        normed = nn.RMSNorm(dtype=x.dtype)(x)
        return x + narrow(nn.silu(widen(normed, HIDDEN)) * widen(normed, HIDDEN)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> Any:
        initializer = nn.with_partitioning(nn.initializers.normal(0.02), ("tensor", "fsdp"))
        x = nn.Embed(VOCABULARY, WIDTH, jnp.bfloat16, embedding_init=initializer)(tokens)
        layers = nn.scan(
            nn.remat(Layer),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=LAYERS,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = layers(name="layers")(jax.lax.with_sharding_constraint(x, P("fsdp")), None)
        return widen(nn.RMSNorm(dtype=x.dtype)(x), VOCABULARY)


SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 3e-4, warmup_steps=100, decay_steps=10_000)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE))
MODEL = Transformer()


def initialize(key: jax.Array, tokens: jax.Array) -> Any:
    params = MODEL.init(key, tokens)["params"]
    return TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER)


def train_step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss(params: Any) -> Any:
        logits = state.apply_fn({"params": params}, tokens).astype(jnp.float32)
        labels = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), VOCABULARY)
        return optax.softmax_cross_entropy(logits, labels).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--length", type=int, default=4096)
    flags = parser.parse_args()

    shape = jax.device_count() // TENSOR, TENSOR
    devices = mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
    mesh = Mesh(devices, ("fsdp", "tensor"))
    random = np.random.default_rng(0)

    def batch() -> Any:
        tokens = random.integers(VOCABULARY, size=(flags.batch, flags.length), dtype=np.int32)
        # On several hosts, device_put would gather and compare all hosts' copies of the batch.
        rows = NamedSharding(mesh, P("fsdp"))
        return jax.make_array_from_callback(tokens.shape, rows, lambda index: tokens[index])

    with jax.set_mesh(mesh):
        inputs = jax.random.key(0), batch()
        shardings = nn.get_sharding(jax.eval_shape(initialize, *inputs), mesh)
        state = jax.jit(initialize, out_shardings=shardings)(*inputs)
        count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        print(
            f"{count / 1e9:.1f} billion parameters on {mesh.size} x {jax.devices()[0].device_kind}"
        )

        step = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, None))
        while state.step < 3:
            state, loss = step(state, batch())
            print(f"step {state.step}: rate {SCHEDULE(state.step):.1e}, loss {loss:.3f}")

    stats = jax.local_devices()[0].memory_stats()
    peak, limit = stats["peak_bytes_in_use"], stats.get("bytes_limit", np.inf)
    print(f"peak HBM {peak / 2**30:.1f} GiB of {limit / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
