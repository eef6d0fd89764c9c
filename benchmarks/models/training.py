"""Programs with a backward pass."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from benchmarks.models import parts
from benchmarks.models.parts import HEAD, VOCABULARY, Devices, Grid, Program, Tree

_LENGTH = 1024
_BATCH = ("data", "fsdp")


@dataclasses.dataclass(frozen=True)
class Decoder:
    """An Adam step of a transformer that scans over its layers."""

    layers: int
    width: int
    batch: int
    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    dtype: Any = jnp.bfloat16
    remat: bool = True
    donates: bool = True

    def __call__(self, devices: Devices) -> Program:
        grid = Grid(devices, data=self.data, fsdp=self.fsdp, tensor=self.tensor)
        tokens = grid.array(self.batch, _LENGTH, split=[_BATCH], dtype=jnp.int32)
        loss, weights = functools.partial(self._loss, grid), self._weights(grid)
        return parts.adam_step(loss, weights, (tokens, tokens), grid, donates=self.donates)

    def _weights(self, grid: Grid) -> Tree:
        width, heads = self.width, self.width // HEAD
        array = functools.partial(grid.array, dtype=self.dtype)

        def stacked(*shape: int, split: tuple[str | None, ...] = ()) -> Any:
            return array(self.layers, *shape, split=(None, *split))

        widening, narrowing = ("fsdp", "tensor"), ("tensor", "fsdp")
        return {
            "embedding": array(VOCABULARY, width, split=narrowing),
            "head": array(width, VOCABULARY, split=widening),
            "layers": {
                "gains": [stacked(width)] * 2,
                "projections": [stacked(width, heads, HEAD, split=widening)] * 3,
                "merge": stacked(heads, HEAD, width, split=("tensor", None, "fsdp")),
                "up": stacked(width, 4 * width, split=widening),
                "down": stacked(4 * width, width, split=narrowing),
            },
        }

    def _loss(self, grid: Grid, weights: Tree, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        def wide(x: jax.Array) -> Any:
            return grid.pin(x, _BATCH, None, "tensor")

        def layer(x: jax.Array, own: Tree) -> tuple[jax.Array, None]:
            normed = parts.normalized(x, own["gains"][0])
            query, key, value = (
                wide(jnp.einsum("btw,whd->bthd", normed, each)) for each in own["projections"]
            )
            scores = jnp.einsum("bthd,buhd->bhtu", query, key)
            shares = parts.attention_weights(scores, jnp.tri(_LENGTH, dtype=bool))
            mixed = jnp.einsum("bhtu,buhd->bthd", shares, value)
            x = grid.pin(x + jnp.einsum("bthd,hdw->btw", mixed, own["merge"]), _BATCH)
            hidden = wide(jax.nn.gelu(parts.normalized(x, own["gains"][1]) @ own["up"]))
            return grid.pin(x + hidden @ own["down"], _BATCH), None

        x = grid.pin(weights["embedding"][tokens], _BATCH)
        x, _ = jax.lax.scan(jax.checkpoint(layer) if self.remat else layer, x, weights["layers"])
        return parts.cross_entropy(wide(x @ weights["head"]), labels)


def experts(devices: Devices) -> Program:
    """The gradients of a layer with two experts on each device. A token goes to one of them."""
    grid, tokens, width = Grid(devices, expert=len(devices)), 4096, 2048
    count = 2 * len(devices)
    capacity, own = 2 * tokens // count, P("expert")

    @jax.shard_map(mesh=grid.mesh, in_specs=(P(), own, own, own), out_specs=own)
    def layer(router: jax.Array, up: jax.Array, down: jax.Array, x: jax.Array) -> jax.Array:
        gates = jax.nn.softmax((x @ router).astype(jnp.float32))
        chosen = jax.nn.one_hot(gates.argmax(-1), count, dtype=jnp.int32)
        seats = jax.nn.one_hot(chosen.cumsum(0) * chosen - 1, capacity, dtype=x.dtype)
        queued = jnp.einsum("tes,tw->esw", seats, x)
        hidden = jax.nn.gelu(jax.lax.all_to_all(queued, "expert", 0, 1, tiled=True) @ up)
        answers = jax.lax.all_to_all(hidden @ down, "expert", 1, 0, tiled=True)
        certainty = gates.max(-1, keepdims=True).astype(x.dtype)
        return jnp.einsum("tes,esw->tw", seats, answers) * certainty

    def loss(arguments: Tree) -> Any:
        return (layer(*arguments).astype(jnp.float32) ** 2).mean()

    shapes = (count, width, 4 * width), (count, 4 * width, width), (len(devices) * tokens, width)
    arguments = grid.array(width, count), *(grid.array(*s, split=["expert"]) for s in shapes)
    return jax.jit(jax.grad(loss), out_shardings=parts.shardings_of(arguments)).trace(arguments)


def convolutions(devices: Devices) -> Program:
    """An Adam step of a residual network with four stages, on 64 images for each device."""
    grid, batch = Grid(devices, data=len(devices)), 64 * len(devices)
    array = functools.partial(grid.array, dtype=jnp.float32)
    stages = [
        (array(3, 3, before, after), array(3, 3, after, after))
        for before, after in itertools.pairwise((3, 64, 128, 256, 512))
    ]

    def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> Any:
        order = "NHWC", "HWIO", "NHWC"
        return jax.nn.relu(
            jax.lax.conv_general_dilated(
                x, kernel.astype(x.dtype), [stride] * 2, "SAME", dimension_numbers=order
            )
        )

    def loss(weights: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
        for halving, residual in weights["stages"]:
            x = convolve(x, halving, 2)
            x += convolve(x, residual, 1)
        return parts.cross_entropy(x.astype(jnp.float32).mean((1, 2)) @ weights["head"], labels)

    images = grid.array(batch, 224, 224, 3, split=["data"])
    labels = grid.array(batch, split=["data"], dtype=jnp.int32)
    return parts.adam_step(
        loss, {"stages": stages, "head": array(512, 1000)}, (images, labels), grid
    )
