"""A trainer sends its weights to a sampler, which has another pod and shards them differently.

This script is the trainer. It starts itself again as the sampler, and gives it its address.
"""

import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod import transfer

WIDTH, HIDDEN, ROUNDS, STEPS = 64, 256, 3, 10
SHAPES = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
# Not an argument, since every user of a machine can read those and the address carries a secret.
ADDRESS_VARIABLE = "TRAINER_ADDRESS"


@jax.jit
def loss_of(weights: dict[str, jax.Array]) -> jax.Array:
    x = jax.random.normal(jax.random.key(0), (128, WIDTH))
    return jnp.square(jnp.tanh(x @ weights["up"]) @ weights["down"] - jnp.sin(x)).mean()


@jax.jit
def step(weights: dict[str, jax.Array]) -> Any:
    return jax.tree.map(lambda w, gradient: w - gradient, weights, jax.grad(loss_of)(weights))


def train(server: transfer.TransferServer) -> None:
    by_rows = NamedSharding(Mesh(jax.devices(), ("fsdp",)), P("fsdp"))
    weights = {
        name: jax.device_put(0.05 * jax.random.normal(jax.random.key(i), shape), by_rows)
        for i, (name, shape) in enumerate(SHAPES.items())
    }
    variables = {ADDRESS_VARIABLE: server.address(), "POCKETPOD_TOPOLOGY": "v5e:2x2"}
    with subprocess.Popen([sys.executable, __file__], env=os.environ | variables) as sampler:
        for version in range(ROUNDS):
            for _ in range(STEPS):
                weights = step(weights)
            server.await_pull(version, weights, timeout=120)  # Training need not wait for it.
            loss = loss_of(weights)
            print(f"trainer on {jax.device_count()}: version {version} loss {loss:.6f}", flush=True)
        server.wait_until_pulled(ROUNDS - 1)
    sys.exit(sampler.returncode)


def sample(connection: transfer.TransferConnection) -> None:
    mesh = Mesh(jax.devices(), ("tensor",))
    specs = {"up": P(None, "tensor"), "down": P("tensor")}
    wanted = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, specs[name]))
        for name, shape in SHAPES.items()
    }
    for version in range(ROUNDS):
        loss = loss_of(connection.pull(version, wanted, timeout=120))
        print(f"sampler on {jax.device_count()}: version {version} loss {loss:.6f}", flush=True)


def main() -> None:
    with transfer.start_transfer_server(jax.devices()[0].client) as server:
        if ADDRESS_VARIABLE in os.environ:
            sample(server.connect(os.environ[ADDRESS_VARIABLE]))
        else:
            train(server)


if __name__ == "__main__":
    main()
