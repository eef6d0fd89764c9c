"""Compiles a sharded layer for a pod that is not attached, and runs it later on one that is.

python compile_ahead.py --topology v5p:8x16x16                  # only look at the program
python compile_ahead.py --topology v5e:4x4 --save layer.bin
pocketpod run --topology v5e:4x4 compile_ahead.py --load layer.bin
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable, topologies
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, HIDDEN, ROWS_PER_DEVICE = 1024, 4096, 8


def layer(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return x + jax.nn.relu(x @ up) @ down


def compile_for(name: str) -> jax.stages.Compiled:
    devices: list[Any] = topologies.get_topology_desc(name, "pocketpod").devices
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    by_rows = NamedSharding(mesh, P("data"))
    x = jax.ShapeDtypeStruct((ROWS_PER_DEVICE * mesh.size, WIDTH), jnp.bfloat16, sharding=by_rows)
    up, down = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in (((WIDTH, HIDDEN), P()), ((HIDDEN, WIDTH), P()))
    )
    compiled = jax.jit(layer).lower(x, up, down).compile()

    memory, costs = compiled.memory_analysis(), compiled.cost_analysis()
    assert memory is not None
    assert costs is not None
    print(f"compiled for {len(devices)} x {devices[0].device_kind}")
    print(f"result: {compiled.output_shardings.spec}")
    print(f"on each device: {costs['flops']:.3g} flops,", end=" ")
    print(f"{memory.argument_size_in_bytes:,} bytes of arguments,", end=" ")
    print(f"about {memory.temp_size_in_bytes:,} of temporaries")
    return compiled


def run(stored: Path) -> None:
    compiled = serialize_executable.deserialize_and_load(*pickle.loads(stored.read_bytes()))
    (x, up, down), _ = compiled.in_avals
    (x_sharding, up_sharding, down_sharding), _ = compiled.input_shardings
    result = compiled(
        jnp.ones(x.shape, x.dtype, device=x_sharding),
        jnp.full(up.shape, 1 / WIDTH, up.dtype, device=up_sharding),
        jnp.full(down.shape, 1 / HIDDEN, down.dtype, device=down_sharding),
    )
    print(f"ran on {len(result.devices())} devices: mean {result.astype(jnp.float32).mean()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compiles ahead of time, or runs the result.")
    parser.add_argument("--topology", default="v5p:8x16x16")
    parser.add_argument("--save", type=Path, help="write the executable to this file")
    parser.add_argument("--load", type=Path, help="run a saved executable instead")
    flags = parser.parse_args()
    if flags.load:
        run(flags.load)
        return
    compiled = compile_for(flags.topology)
    if flags.save:
        flags.save.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))


if __name__ == "__main__":
    main()
