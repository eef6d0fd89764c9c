"""Programs that some jaxlib's XLA:CPU gets wrong or crashes on, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support

pytestmark = pytest.mark.usefixtures("float32_dots")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def broadcast_into_batched_dot(xp, x, y, w):
    return x.sum(2) + xp.einsum("bik,bjk->bij", y * y, xp.broadcast_to(w, (32, 16, 8)))


def dot_into_sum(xp, x, w):
    return ((w @ x.T) ** 2).sum(0)


def sum_of_rank_seven(xp, x, y):
    return (x * y).sum(3)


CASES = [
    (broadcast_into_batched_dot, [(32, 16, 2, 16), (32, 16, 8), (16, 8)]),
    (dot_into_sum, [(32769, 3), (3, 3)]),
    (sum_of_rank_seven, [(3, 1, 2, 2, 8, 8, 8)] * 2),
]


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
@pytest.mark.parametrize(("function", "shapes"), CASES, ids=[case[0].__name__ for case in CASES])
def test_no_executor_meets_the_bugs_of_fusions_around_a_reduction(function, shapes, mode):
    arguments = [normal(*shape) for shape in shapes]
    with support.attached("v5e-8", mode=mode):
        on_all = [support.shard(each, support.mesh_on()) for each in arguments]
        for given in (arguments, on_all):
            result = jax.jit(lambda *given: function(jnp, *given))(*given)
            np.testing.assert_allclose(result, function(np, *arguments), rtol=1e-4, atol=1e-4)


def test_a_user_can_still_turn_the_library_off():
    def has_library_call(**options):
        compiled = jax.jit(jnp.matmul, compiler_options=options).lower(x, x).compile()
        return "__ynn_fusion" in compiled.as_text()

    x = normal(256, 256)
    assert has_library_call()
    assert not has_library_call(xla_cpu_experimental_ynn_fusion_type="")


def test_a_dot_from_bfloat16_to_float32_may_be_transposed():
    x = np.random.default_rng(0).integers(-8, 9, (256, 128)).astype(jnp.bfloat16)
    product = jax.jit(lambda x: jax.lax.dot(x, x[:128], preferred_element_type=np.float32).T)(x)
    np.testing.assert_array_equal(product, (np.float32(x) @ np.float32(x[:128])).T)
