"""Finds the best pod, mesh and batch for the model of train_70b.py. It runs nothing.

python examples/plan_70b.py
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from train_70b import initialize, train_step  # type: ignore[import-not-found]

import pocketpod

LENGTH = 4096


def build(devices: list[Any], mesh: Mesh, batch: int) -> jax.stages.Lowered:
    """Returns the training step on `mesh`, for `batch` sequences in all."""
    rows = NamedSharding(mesh, P("fsdp"))
    tokens = jax.ShapeDtypeStruct((batch, LENGTH), jnp.int32, sharding=rows)
    with jax.set_mesh(mesh):
        state = jax.eval_shape(lambda tokens: initialize(jax.random.key(0), tokens), tokens)
        shardings = nn.get_sharding(state, mesh)
        step = jax.jit(
            train_step,
            in_shardings=(shardings, rows),
            out_shardings=(shardings, None),
            donate_argnums=0,
        )
        return step.lower(state, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description="Ranks pods and meshes for a 70B model.")
    parser.add_argument("topologies", nargs="*", default=["v5p-256..1024", "v6e-256"])
    parser.add_argument("--report", help="a folder for the plan's page")
    flags = parser.parse_args()
    result = pocketpod.plan(
        build,
        flags.topologies,
        vary={"batch": [256, 512]},
        mesh_axes=("fsdp", "tensor"),
        work=f"batch*{LENGTH}",
        report=flags.report,
    )
    print(result)


if __name__ == "__main__":
    main()
