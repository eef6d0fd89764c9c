"""JAX's own kernels for a TPU, forward and backward in a shard_map, against plain jax.numpy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import flash_attention, megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pocketpod
from tests import support

pytestmark = pytest.mark.usefixtures("float32_dots")

GROUP_SIZES = np.array([100, 0, 28, 128], np.int32)


def attention(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k)
    is_earlier = jnp.tri(q.shape[2], dtype=bool)
    return jax.nn.softmax(jnp.where(is_earlier, scores, -jnp.inf)) @ v


def splash_attention(q, k, v):
    _, heads, length, _ = q.shape
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    return jax.vmap(splash.make_splash_mha_single_device(mask))(q, k, v)


def flash(q, k, v):
    return flash_attention.flash_attention(q, k, v, causal=True)


def grouped(rows, weights):
    return megablox.gmm(rows[0], weights[0], GROUP_SIZES)[None]


def row_by_row(rows, weights):
    return jnp.einsum("bmk,bmkn->bmn", rows, weights[:, np.repeat(np.arange(4), GROUP_SIZES)])


KERNELS = {
    "splash": (splash_attention, attention, [(2, 2, 256, 128)] * 3),
    "flash": (flash, attention, [(2, 2, 256, 128)] * 3),
    "megablox": (grouped, row_by_row, [(2, 256, 128), (2, 4, 128, 128)]),
}


def with_gradients(function, *arrays):
    result, pullback = jax.vjp(function, *arrays)
    return result, *pullback(jnp.cos(result))


def step_of(kernel, devices):
    """Returns a step whose results leave the axis y out, so that replicas might differ."""
    mesh = Mesh(np.reshape(devices, (-1, 2)), ("x", "y"))
    mapped = jax.shard_map(kernel, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    return jax.jit(functools.partial(with_gradients, mapped))


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_and_its_gradients_are_those_of_plain_arithmetic(name, mode):
    kernel, plain, shapes = KERNELS[name]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) / 4 for shape in shapes]
    with support.attached("v5e:2x2", mode=mode) as devices:
        results = jax.device_get(step_of(kernel, devices)(*arrays))
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.device_get(jax.jit(functools.partial(with_gradients, plain))(*arrays))
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


def test_splash_attention_over_a_long_sequence_is_charged_no_scores():
    q = jax.ShapeDtypeStruct((4, 2, 8192, 128), jnp.bfloat16)
    one_heads_scores = 8192 * 8192 * 2
    splashed, plain = (
        pocketpod.analyze(step_of(each, jax.devices()).lower(q, q, q))
        for each in (splash_attention, attention)
    )
    assert splashed.memory.temp_bytes < one_heads_scores / 2 < plain.memory.temp_bytes
    assert not splashed.unknown_loops


def attend_to_pages(q, keys, values, pages, length):
    """Attends from the last tokens of one sequence. The keys are [page, token, head, feature]."""
    k, v = (np.repeat(np.concatenate(each[pages])[:length], 2, axis=1) for each in (keys, values))
    scores = np.einsum("qhd,khd->hqk", q, k)
    weights = np.exp(scores) * np.tri(len(q), length, length - len(q))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("queries", [[1, 1, 1], [5, 1, 10]], ids=["paged", "ragged paged"])
def test_paged_attention_is_that_of_numpy(queries):
    random, starts = np.random.default_rng(0), np.cumsum([0, *queries], dtype=np.int32)
    q = random.standard_normal((starts[-1], 4, 128), np.float32) / 4
    keys, values = random.standard_normal((2, 12, 16, 2, 128), np.float32) / 4
    # The kernel for single tokens rounds them in any case.
    keys, values = (np.float32(each.astype(jnp.bfloat16)) for each in (keys, values))
    pages, lengths = random.permutation(12).reshape(3, 4).astype(np.int32), np.int32([64, 3, 41])
    if starts[-1] == 3:
        by_head = (each.transpose(2, 0, 1, 3) for each in (keys, values))
        result = paged_attention(q, *by_head, lengths, pages, pages_per_compute_block=2)
    else:
        both = np.stack([keys, values], axis=3).reshape(12, 16, 4, 128)
        blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}
        result = ragged_paged_attention(q, both, lengths, pages, starts, np.int32([3]), **blocks)
    parts = zip(np.split(q, starts[1:-1]), pages, lengths, strict=True)
    expected = [attend_to_pages(part, keys, values, *rest) for part, *rest in parts]
    np.testing.assert_allclose(result, np.concatenate(expected), atol=2e-5)
