"""Random ops between a device's gradient and its psum give the same shards as on the cpu backend.

Some of the ops are linear, and fold moves the psum past them. The others must stop it. All numbers
are small multiples of a power of two, so that no order of the sums can round.
"""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.support import assert_folds_like_cpu, in_mode, shard

pytestmark = pytest.mark.usefixtures("float32_dots")

XY = ("x", "y")
SIDE = 8
AXES = st.sampled_from([(), ("x",), ("y",), XY])


def among(row, axes):
    """Returns a row on which the devices along `axes` agree."""
    return lax.pmax(row, axes) if axes else row


def whole(row):
    return row.sum().astype(int)


def loop(g, h, row):
    step = lambda i, total: total * 2 + h + jnp.outer(row + i, row)  # noqa: E731
    return lax.fori_loop(0, whole(row) % 3, step, g)


def decaying_loop(g, h, row):
    return lax.scan(lambda total, x: (total * x + jnp.outer(row, h[0]), None), g, row[:2])[0]


def loop_that_makes_its_factor(g, h, row):
    def step(state, x):
        return (state[0] + jnp.outer(row, row + x), state[1] + x), None

    return jnp.multiply(*lax.scan(step, (g, 0.0), row[:2])[0])


def loop_with_a_psum(g, h, row):
    def step(total, x):
        return total + jnp.outer(row, row), lax.psum(total * x, "y")

    return lax.scan(step, g, row[:2])[1].sum(0)


TERMS = {
    "dot": lambda a, b: a[:2].T @ b[:2],
    "scatter": lambda a, b: jnp.ones((SIDE, SIDE)).at[a[0, :3].astype(int)].add(b[:3]),
    "convolution": lambda a, b: lax.conv(a[:1].T[..., None], b[:1].T[..., None], [1], "VALID")[
        ..., 0
    ],
}
# Each takes two terms, and a row that may differ between devices.
OPS = {
    "subtract": lambda g, h, row: g - h.T,
    "add a number": lambda g, h, row: g + row[0],
    "scale": lambda g, h, row: row[1] * g,
    "scale by the other term": lambda g, h, row: g * (h[0, 0] % 3),
    "scale columns": lambda g, h, row: g * row,
    "divide": lambda g, h, row: g / jnp.where(row[2] > 0, 2.0, -1.0),
    "select": lambda g, h, row: jnp.where(row > 0, g, h),
    "pad": lambda g, h, row: lax.pad(g[1:], row[0], [(0, 1, 0), (0, 0, 0)]),
    "concatenate": lambda g, h, row: jnp.concatenate([g[::2], h[:3:-1]]),
    "reduce": lambda g, h, row: lax.reduce(g, 3.0, lax.add, [0]) + h,
    "gather": lambda g, h, row: g[row.astype(int)],
    "set": lambda g, h, row: g.at[whole(row) % 4 + jnp.array([0, 2])].set(h[:2]),
    "update": lambda g, h, row: lax.dynamic_update_slice(g, h[:2], (whole(row), 0)),
    "project": lambda g, h, row: g @ jnp.diag(row),
    "barrier": lambda g, h, row: jnp.subtract(*lax.optimization_barrier((g, h))),
    "branch": lambda g, h, row: lax.cond(row[0] > 0, lambda: g + jnp.outer(row, row), lambda: h),
    "psum": lambda g, h, row: lax.psum(g, "x"),
    "psum_scatter": lambda g, h, row: jnp.tile(lax.psum_scatter(g, "y", tiled=True), (4, 1)),
    "truncate": lambda g, h, row: (g / 2).astype(int).astype(float),
    "maximum": lambda g, h, row: jnp.maximum(g, h),
    "maximum of rows": lambda g, h, row: g.max(0) + h,
    "scatter a maximum": lambda g, h, row: g.at[jnp.array([0, 2])].max(h[:2]),
    "loop": loop,
    "decaying loop": decaying_loop,
    "loop that makes its factor": loop_that_makes_its_factor,
    "loop with a psum": loop_with_a_psum,
}


@hypothesis.settings(max_examples=80)
@hypothesis.given(
    terms=st.lists(st.tuples(st.sampled_from(list(TERMS)), AXES, AXES), min_size=2, max_size=2),
    steps=st.lists(st.tuples(st.sampled_from(list(OPS)), AXES), min_size=1, max_size=4),
    summed=st.sampled_from([XY, ("x",), ("y",)]),
    limit=st.sampled_from([0, 1 << 10]),
)
def test_a_psum_moves_only_where_its_result_stays_the_same(terms, steps, summed, limit):
    def body(a, b):
        def term(i):
            kind, first, second = terms[i % 2]
            return TERMS[kind](among(a[i:], first), among(b[i:], second))

        g = term(0)
        for i, (name, axes) in enumerate(steps, 1):
            g = OPS[name](g, term(i), among(a[-i], axes))
        return lax.psum(g, summed)

    def program(mesh):
        values = np.random.default_rng(0).integers(-2, 3, (2, 8 * SIDE, SIDE)).astype(np.float32)
        mapped = jax.shard_map(body, mesh=mesh, in_specs=P(XY), out_specs=P(XY), check_vma=False)
        return jax.jit(mapped)(*(shard(each, mesh, XY) for each in values))

    with in_mode("fold", fold_batch_limit=limit):
        assert_folds_like_cpu(program, tolerance=0)
