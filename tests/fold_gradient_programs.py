"""Ordinary ways to compute a gradient with a shard_map, on a mesh with the axes "x" and "y".

A `Model` gives one device's loss. A way takes a model and a `Mapper`, and returns a function of
the weights and the batch. The weights are much larger than a device's activations, so a program
that holds a copy of them or a gradient for each device stands out by its memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

XY = ("x", "y")
WIDTH, ROWS = 192, 2
SQUARE = (WIDTH, WIDTH)


@dataclasses.dataclass(frozen=True)
class Model:
    loss: Callable[..., Any]
    shapes: dict[str, tuple[int, ...]]
    specs: Any = dataclasses.field(default_factory=P)
    data_axes: tuple[str, ...] = XY

    def arguments(self, mesh):
        random = np.random.default_rng(0)
        weights = {
            name: random.standard_normal(shape, np.float32) / WIDTH**0.5
            for name, shape in self.shapes.items()
        }
        shards = np.prod([mesh.shape[axis] for axis in self.data_axes], dtype=int)
        return weights, random.standard_normal((shards * ROWS, WIDTH), np.float32)


@dataclasses.dataclass(frozen=True)
class Mapper:
    mesh: Mesh
    check_vma: bool

    def __call__(self, function, model, out_specs):
        in_specs = model.specs, P(model.data_axes)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=self.check_vma,
        )


def dense(w, x):
    return (jnp.tanh(jnp.tanh(x @ w["first"] + w["bias"]) @ w["second"]) ** 2).mean()


def layer(x, w):
    return x + jnp.tanh(x @ w), None


def scanned(w, x, step=layer):
    return (lax.scan(step, x, w["layers"])[0] ** 2).mean()


def checkpointed(w, x):
    return scanned(w, x, jax.checkpoint(layer))


def unrolled_with_saved_dots(w, x):
    for each in w["layers"]:
        x, _ = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)(x, each)
    return (x**2).mean()


def recurrent(w, x):
    return (lax.scan(lambda x, _: layer(x, w["first"]), x, length=3)[0] ** 2).mean()


def in_bfloat16(w, x):
    w, x = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (w, x))
    return (lax.scan(layer, x, w["layers"])[0].astype(jnp.float32) ** 2).mean()


def tied_embedding(w, x):
    tokens = jnp.argmax(x, 1)
    logits = jnp.tanh(w["first"][tokens]) @ w["first"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens // 2).mean()


def convolutional(w, x):
    images = x.reshape(-1, 2, 1, WIDTH // 2)
    for name in ("first", "second"):
        images = jnp.tanh(
            lax.conv_general_dilated(
                images, w[name], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        )
    return (images**2).mean()


def normalized_and_decayed(w, x):
    unit = w["first"] / jnp.linalg.norm(w["first"], axis=0)
    return (jnp.tanh(x @ unit) ** 2).mean() + 0.01 * (w["first"] ** 2).sum()


def with_fused_projections(w, x):
    query, key = (x @ part for part in jnp.split(w["first"], 2, axis=1))
    both = jnp.einsum("bd,dhk->bhk", x, w["second"].reshape(WIDTH, 4, -1))
    return (jax.nn.softmax(query * key) * both.reshape(len(x), -1)[:, ::2]).mean()


def with_dropout(w, x):
    key = jax.random.fold_in(jax.random.key(0), lax.axis_index(XY))
    return dense(w, jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0))


def with_batch_norm(w, x):
    x = x @ w["first"] + w["bias"]
    x = (x - lax.pmean(x.mean(0), XY)) * lax.rsqrt(lax.pmean((x**2).mean(0), XY))
    return (jnp.tanh(x @ w["second"]) ** 2).mean()


def with_a_branch(w, x):
    is_even = lax.psum(jnp.argmax(x), XY) % 2 == 0
    branches = (lambda name=name: jnp.tanh(x @ w[name]) for name in ("first", "second"))
    return ((lax.cond(is_even, *branches) + w["bias"]) ** 2).mean()


def fully_sharded(w, x):
    return scanned(w, x, lambda x, w: layer(x, lax.all_gather(w, XY, tiled=True)))


def tensor_parallel(w, x, axes="y"):
    def step(x, w):
        return x + lax.psum(jax.nn.gelu(x @ w[0]) @ w[1] * 0.5, axes), None

    return (lax.scan(step, x, (w["up"], w["down"]))[0] ** 2).mean()


_DENSE = {"first": SQUARE, "second": SQUARE, "bias": (WIDTH,)}
_LAYERS = {"layers": (2, *SQUARE)}
_KERNEL = (3, 1, WIDTH // 2, WIDTH // 2)
MODELS = {
    model.loss.__name__: model
    for model in (
        *(Model(f, _DENSE) for f in (dense, with_dropout, with_batch_norm, with_a_branch)),
        *(Model(f, _LAYERS) for f in (scanned, checkpointed, unrolled_with_saved_dots)),
        *(Model(f, {"first": SQUARE}) for f in (recurrent, tied_embedding, normalized_and_decayed)),
        Model(in_bfloat16, _LAYERS),
        Model(convolutional, {"first": _KERNEL, "second": _KERNEL}),
        Model(with_fused_projections, {"first": SQUARE, "second": SQUARE}),
        Model(fully_sharded, _LAYERS, P(None, XY)),
        Model(
            tensor_parallel,
            {"up": (2, *SQUARE), "down": (2, *SQUARE)},
            {"up": P(None, None, "y"), "down": P(None, "y")},
            data_axes=("x",),
        ),
    )
}


def mean_loss(model, mapper):
    return mapper(lambda w, x: lax.pmean(model.loss(w, x), model.data_axes), model, P())


def own_gradient(model, w, x):
    """Returns the gradient of this device's loss alone, which JAX does not sum."""

    def varying(array):
        missing = tuple(
            axis for axis in model.data_axes if axis not in jax.typeof(array).mat.varying
        )
        return lax.pcast(array, missing, to="varying")

    return jax.grad(model.loss)(jax.tree.map(varying, w), x)


def outside(model, mapper):
    return jax.value_and_grad(mean_loss(model, mapper))


def inside(model, mapper):
    loss = jax.grad(lambda w, x: lax.pmean(model.loss(w, x), model.data_axes))
    return mapper(loss, model, model.specs)


def outside_with_the_mean_outside(model, mapper):
    losses = mapper(lambda w, x: model.loss(w, x)[None], model, P(model.data_axes))
    return jax.grad(lambda w, x: losses(w, x).mean())


def outside_with_aux_and_adam(model, mapper):
    def loss_and_metrics(w, x):
        loss = model.loss(w, x)
        return lax.pmean(loss, model.data_axes), loss[None]

    mapped = mapper(loss_and_metrics, model, (P(), P(model.data_axes)))
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1.0, eps=1e-2))

    def step(w, x):
        values, gradient = jax.value_and_grad(mapped, has_aux=True)(w, x)
        updates, state = optimizer.update(gradient, optimizer.init(w), w)
        return values, optax.apply_updates(w, updates), state

    return step


def outside_a_checkpoint(model, mapper):
    return jax.grad(jax.checkpoint(jax.jit(mean_loss(model, mapper))))


def outside_a_scan(model, mapper):
    loss = mean_loss(model, mapper)

    def total(w, x):
        return lax.scan(lambda total, x: (total + loss(w, x), None), 0.0, jnp.stack([x, -x]))[0]

    return jax.grad(total)


def outside_a_branch(model, mapper):
    loss = mean_loss(model, mapper)
    return jax.grad(lambda w, x: lax.cond(x.max() > 0, loss, lambda w, x: x.min(), w, x))


def outside_and_accumulated(model, mapper):
    gradient = jax.grad(mean_loss(model, mapper))

    def accumulate(w, x):
        add = lambda total, x: (jax.tree.map(jnp.add, total, gradient(w, x)), None)  # noqa: E731
        return lax.scan(add, jax.tree.map(jnp.zeros_like, w), jnp.stack([x, -x]))[0]

    return accumulate


def outside_twice(model, mapper):
    """Returns a product of the Hessian with a vector."""
    gradient = jax.grad(mean_loss(model, mapper))
    return lambda w, x: jax.jvp(lambda w: gradient(w, x), (w,), (w,))[1]


def before_the_mean(change):
    """Makes a way of `change(gradient, weights, batch)`, which each device applies to each leaf."""

    @functools.wraps(change)
    def way(model, mapper):
        def step(w, x):
            changed = jax.tree.map(lambda g, w: change(g, w, x), own_gradient(model, w, x), w)
            return lax.pmean(changed, model.data_axes)

        return mapper(step, model, model.specs)

    return way


@before_the_mean
def scaled(g, w, x):
    return g * 0.25 / lax.psum((x > 0).sum(), XY)


@before_the_mean
def scaled_by_share(g, w, x):
    count = (x > 0).sum()
    return g * count / lax.psum(count, XY)


@before_the_mean
def divided_by_count(g, w, x):
    return g / (x > 0).sum()


@before_the_mean
def divided_twice(g, w, x):
    return (g + 0.01 * w) / (x > 0).sum() / (1 + abs(x).max().astype(g.dtype))


@before_the_mean
def masked_and_decayed(g, w, x):
    return jnp.where(w > 0, g, 0).at[jnp.array([0, 3])].set(0) + 0.01 * w


@before_the_mean
def applied(g, w, x):
    return w - 30 * g


@before_the_mean
def compressed(g, w, x):
    return g.astype(jnp.bfloat16)


def accumulated(model, mapper):
    def step(w, x):
        def add(total, x):
            return jax.tree.map(lambda t, g: t + g / 2, total, own_gradient(model, w, x)), None

        zeros = jax.tree.map(jnp.zeros_like, own_gradient(model, w, x))
        return lax.pmean(lax.scan(add, zeros, jnp.stack([x, -x]))[0], model.data_axes)

    return mapper(step, model, model.specs)


def stacked(model, mapper):
    def step(w, x):
        each = jax.vmap(lambda x: own_gradient(model, w, x))(jnp.stack([x, -x]))
        return lax.pmean(jax.tree.map(lambda g: g.mean(0), each), model.data_axes)

    return mapper(step, model, model.specs)


def in_one_bucket_and_two_steps(model, mapper):
    def step(w, x):
        bucket = jnp.concatenate([g.ravel() for g in jax.tree.leaves(own_gradient(model, w, x))])
        return lax.psum(lax.psum_scatter(bucket / 3, "y", tiled=True) / 2, "x")

    return mapper(step, model, P("y"))


def averaged_outside(model, mapper):
    def step(w, x):
        return jax.tree.map(lambda g: g[None], own_gradient(model, w, x))

    each = mapper(step, model, P(model.data_axes))
    return lambda w, x: jax.tree.map(lambda g: g.mean(0), each(w, x))


@before_the_mean
def clipped_by_norm(g, w, x):
    return g / jnp.maximum(1e-3, jnp.sqrt((g**2).sum()))


@before_the_mean
def clipped_by_value(g, w, x):
    return jnp.clip(2 * g, -1e-3, 1e-3) / 2


@before_the_mean
def squared(g, w, x):
    return g * g


@before_the_mean
def inverted(g, w, x):
    return 1 / (g + 2) - 0.5


@before_the_mean
def masked_by_each_device(g, w, x):
    return jnp.where(x[0] > 0, g, 0)


@before_the_mean
def dropped_by_some_devices(g, w, x):
    return lax.cond(x[0, 0] > 0, lambda: g, lambda: -2 * g)


@before_the_mean
def rolled_by_each_device(g, w, x):
    return jnp.roll(g, jnp.argmax(x), 0)


@before_the_mean
def reduced_to_its_maximum(g, w, x):
    return jnp.broadcast_to(g.max(0), g.shape)


OUTSIDE = [
    outside_with_the_mean_outside,
    outside_with_aux_and_adam,
    outside_a_checkpoint,
    outside_a_scan,
    outside_a_branch,
    outside_and_accumulated,
    outside_twice,
]
LINEAR = [
    scaled,
    scaled_by_share,
    divided_by_count,
    masked_and_decayed,
    applied,
    compressed,
    accumulated,
    stacked,
    in_one_bucket_and_two_steps,
    averaged_outside,
]
NOT_LINEAR = [
    clipped_by_norm,
    clipped_by_value,
    squared,
    inverted,
    masked_by_each_device,
    dropped_by_some_devices,
    rolled_by_each_device,
    reduced_to_its_maximum,
]
