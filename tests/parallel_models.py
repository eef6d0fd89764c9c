"""Models that are written for one device of a 2D mesh, in sizes that are drawn at random.

Each takes a generator and the sizes of the axes "x" and "y". It returns a function that gives one
device's loss, and for each of its arguments the whole array's shape and its spec. The sizes are
those at which XLA:CPU hands ops to its libraries, once they are folded.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

XY = ("x", "y")


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def ring(size):
    return [(i, (i + 1) % size) for i in range(size)]


def repeat(random, step, state, count):
    """Calls `state = step(state, i)` in a scan or unrolled, and with or without a checkpoint."""
    step = pick(random, step, jax.checkpoint(step))
    unroll = pick(random, 1, count) if count <= 4 else 1
    return lax.scan(lambda s, i: (step(s, i), None), state, jnp.arange(count), unroll=unroll)[0]


def like(x, value=0.0):
    """Returns an array of `value` that varies over the same mesh axes as `x`."""
    return 0 * lax.stop_gradient(x) + value


def normalized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-3)


def experts(random, nx, ny):
    tokens, width, chosen = pick(random, 16, 24, 64), pick(random, 16, 32, 40), pick(random, 1, 2)
    capacity = max(2, chosen * tokens // nx // pick(random, 1, 2))

    def loss(weights, router, x):
        gates, expert = lax.top_k(jax.nn.softmax(x @ router), chosen)
        gates, expert = gates.ravel(), expert.ravel()
        counts = jnp.cumsum(jax.nn.one_hot(expert, nx, dtype=int), 0)
        place = counts[jnp.arange(len(expert)), expert] - 1
        sent = jnp.zeros((nx, capacity, width))
        sent = sent.at[expert, place].add(jnp.repeat(x, chosen, 0), mode="drop")
        done = jax.nn.gelu(lax.all_to_all(sent, "x", 0, 0, tiled=True) @ weights[0])
        back = lax.all_to_all(done, "x", 0, 0, tiled=True)
        y = back.at[expert, place].get(mode="fill", fill_value=0)
        return ((y * gates[:, None]) ** 2).sum()

    return loss, [
        ((nx, width, width), P("x")),
        ((width, nx), P()),
        ((nx * ny * tokens, width), P(XY)),
    ]


def ring_attention(random, nx, ny):
    length, heads, depth = pick(random, 8, 16, 32), pick(random, 1, 2, 4), pick(random, 8, 16, 24)
    width, is_causal, seed = heads * depth, pick(random, True, False), random.integers(99)

    def loss(weights, x):
        q, k, v = jnp.einsum("bsd,tdhk->tbhsk", x, weights)
        me, rows = lax.axis_index("x"), jnp.arange(length)

        def step(state, i):
            k, v, total, weight, top = state
            scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / depth
            if is_causal:
                is_seen = (me * length + rows)[:, None] >= (me - i) % nx * length + rows
                scores = jnp.where(is_seen, scores, -1e9)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            scale, p = jnp.exp(top - new_top), jnp.exp(scores - new_top)
            k, v, mixed = *lax.ppermute((k, v), "x", ring(nx)), p @ v
            return k, v, total * scale + mixed, weight * scale + p.sum(-1, keepdims=True), new_top

        start = k, v, like(q), like(q[..., :1]), like(q[..., :1], -1e4)
        _, _, total, weight, _ = repeat(np.random.default_rng(seed), step, start, nx)
        return ((total / weight) ** 2).sum()

    batch = ny * pick(random, 1, 2)
    return loss, [((3, width, heads, depth), P()), ((batch, nx * length, width), P("y", "x"))]


def pipeline(random, nx, ny):
    batches, rows, width = pick(random, 2, 3, 4), pick(random, 8, 16, 32), pick(random, 16, 32, 48)
    is_skipping, seed = pick(random, True, False), random.integers(99)

    def loss(weights, bias, head, x):
        stage = lax.axis_index("x")

        def layer(h):
            return h + jnp.tanh(normalized(h) @ weights[0] + bias[0])

        def tick(state, t):
            h, total = state
            h = jnp.where(stage == 0, x[jnp.minimum(t, batches - 1)], h)
            is_busy = (stage <= t) & (t < stage + batches)
            h = lax.cond(is_busy, layer, lambda h: h, h) if is_skipping else layer(h)
            error = jax.nn.logsumexp(h @ head, -1).sum()
            total += jnp.where(is_busy & (stage == nx - 1), error, 0)
            return lax.ppermute(h, "x", ring(nx)[:-1]), total

        start = like(x[0] @ weights[0])
        return repeat(np.random.default_rng(seed), tick, (start, start.sum()), batches + nx - 1)[1]

    return loss, [
        ((nx, width, width), P("x")),
        ((nx, width), P("x")),
        ((width, 24), P()),
        ((batches, ny * rows, width), P(None, "y")),
    ]


def collective_matmul(random, nx, ny):
    rows, width, hidden = pick(random, 8, 16, 32), pick(random, 16, 32, 64), pick(random, 8, 24, 32)
    seed = random.integers(99)

    def loss(up, down, x):
        me = lax.axis_index("y")

        def gather_and_multiply(state, i):
            x, h = state
            h = lax.dynamic_update_slice_in_dim(h, x @ up, (me - i) % ny * rows, 0)
            return lax.ppermute(x, "y", ring(ny)), h

        start = jnp.tile(like(x @ up), (ny, 1))
        h = jax.nn.silu(repeat(np.random.default_rng(seed), gather_and_multiply, (x, start), ny)[1])

        def multiply_and_scatter(total, i):
            part = lax.dynamic_slice_in_dim(h, (me - i - 1) % ny * rows, rows) @ down
            return lax.ppermute(total, "y", ring(ny)) + part

        y = repeat(np.random.default_rng(seed + 1), multiply_and_scatter, like(x), ny)
        return (normalized(x + y) * x).sum()

    return loss, [
        ((width, ny * hidden), P(None, "y")),
        ((ny * hidden, width), P("y")),
        ((nx * ny * rows, width), P(XY)),
    ]


def sharded_language_model(random, nx, ny):
    """Returns a model with FSDP on "x", and tensor parallelism with a split vocabulary on "y"."""
    tokens, layers, words = pick(random, 16, 32, 48), pick(random, 2, 3), pick(random, 8, 20)
    width, hidden, seed = nx * pick(random, 4, 8), pick(random, 8, 16, 32), random.integers(99)

    def loss(table, up, down, scale):
        own = (lax.axis_index("x") * 7 + jnp.arange(tokens) * 5) % (ny * words)
        own -= lax.axis_index("y") * words
        is_own = (own >= 0) & (own < words)
        x = lax.psum(jnp.where(is_own[:, None], table[own % words], 0), "y")

        def layer(x, i):
            h = (normalized(x) * scale[i]) @ lax.all_gather(up[i], "x", tiled=True)
            y = jax.nn.gelu(h) @ lax.all_gather(down[i], "x", axis=1, tiled=True)
            return x + lax.psum(y, "y")

        logits = normalized(repeat(np.random.default_rng(seed), layer, x, layers)) @ table.T
        top = lax.pmax(lax.stop_gradient(logits).max(-1), "y")
        total = lax.psum(jnp.exp(logits - top[:, None]).sum(-1), "y")
        right = jnp.take_along_axis(logits, (own[:, None] + 1) % words, 1)[:, 0]
        return (jnp.log(total) + top - jnp.where(is_own, right, 0)).sum()

    return loss, [
        ((ny * words, width), P("y")),
        ((layers, width, ny * hidden), P(None, "x", "y")),
        ((layers, ny * hidden, width), P(None, "y", "x")),
        ((layers, width), P()),
    ]


def convolution_with_halos(random, nx, ny):
    rows, columns, channels = pick(random, 4, 8), pick(random, 8, 12), pick(random, 4, 8, 16)
    layout = ("NHWC", "HWIO", "NHWC")

    def loss(first, second, x):
        for kernel in (first, second):
            above = lax.ppermute(x[:, -1:], "y", ring(ny)[:-1])
            below = lax.ppermute(x[:, :1], "y", [pair[::-1] for pair in ring(ny)[:-1]])
            padded = jnp.concatenate([above, x, below], 1)
            x = lax.conv_general_dilated(
                padded, kernel, (1, 1), [(0, 0), (1, 1)], None, None, layout
            )
            x -= lax.pmean(x.mean((0, 1, 2)), XY)
            x = jax.nn.elu(x * lax.rsqrt(lax.pmean((x**2).mean((0, 1, 2)), XY)))
        return (x.mean((1, 2)) ** 2).sum()

    kernel = (3, 3, channels, channels), P()
    return loss, [kernel, kernel, ((2 * nx, ny * rows, columns, channels), P(*XY))]


MODELS = [
    experts,
    ring_attention,
    pipeline,
    collective_matmul,
    sharded_language_model,
    convolution_with_halos,
]
