"""A stack of two-matrix layers, on abstract arrays, whose traffic is easy to derive."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import topologies
from jax.sharding import PartitionSpec as P

LAYERS, BATCH, WIDTH, HIDDEN = 6, 16384, 512, 2048


def mesh_of(pod, slices=1, **sizes):
    """Returns a mesh with these axis sizes. Its first axis is the one that crosses slices."""
    is_name = isinstance(pod, str)
    devices = topologies.get_topology_desc(pod, num_slices=slices).devices if is_name else pod
    sizes |= {name: 1 for name in ("data", "fsdp", "tensor") if name not in sizes}
    return jax.sharding.Mesh(np.array(devices).reshape([*sizes.values()]), tuple(sizes))


def array(mesh, shape, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


def training_step(mesh, *, unroll=False, donate=True, layers=LAYERS):
    """Returns the lowered training step."""

    def by_batch(x, *rest):
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(("data", "fsdp"), *rest)))

    def layer(x, weights):
        up, down = weights
        return by_batch(by_batch(jnp.tanh(x @ up), "tensor") @ down), None

    def loss(weights, x):
        return (lax.scan(layer, x, weights, unroll=unroll)[0].astype(jnp.float32) ** 2).sum()

    def step(weights, x):
        value, gradients = jax.value_and_grad(loss)(weights, x)
        return jax.tree.map(jnp.subtract, weights, gradients), value

    weights = (
        array(mesh, (layers, WIDTH, HIDDEN), None, "fsdp", "tensor", dtype=jnp.bfloat16),
        array(mesh, (layers, HIDDEN, WIDTH), None, "tensor", "fsdp", dtype=jnp.bfloat16),
    )
    x = array(mesh, (BATCH, WIDTH), ("data", "fsdp"), dtype=jnp.bfloat16)
    shardings = tuple(each.sharding for each in weights), None
    return jax.jit(step, donate_argnums=(0,) * donate, out_shardings=shardings).lower(weights, x)
