"""Layouts that the compiler is left to choose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout, with_layout_constraint

import pocketpod
from tests import support
from tests.support import matrix, mesh_on, shard


@pytest.fixture(params=["spmd", "fold", "dry"])
def x(request):
    with support.attached("v5e-8", mode=request.param):
        yield shard(matrix(16, 8), mesh_on(), "x", "y")


def test_a_program_with_automatic_layouts_takes_arguments_in_those_that_it_chose(x):
    automatic = Format(Layout.AUTO, x.sharding)
    program = jax.jit(lambda x: (x @ x.T, x.T), in_shardings=automatic, out_shardings=automatic)
    lowered = program.lower(jax.ShapeDtypeStruct(x.shape, x.dtype))
    compiled = lowered.compile()
    gram, transposed = compiled(jax.device_put(x, compiled.input_formats[0][0]))
    values = np.asarray(x)
    np.testing.assert_allclose(gram, values @ values.T, atol=1e-5)
    np.testing.assert_array_equal(transposed, values.T)
    assert pocketpod.analyze(lowered).collectives


def test_a_result_may_have_a_constrained_layout(x):
    by_column = Layout(major_to_minor=(1, 0))
    result = jax.jit(lambda x: with_layout_constraint(jnp.cumsum(x, 0), by_column))(x)
    np.testing.assert_allclose(result, np.cumsum(np.asarray(x), 0), atol=1e-5)
