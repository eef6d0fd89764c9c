"""A folded gradient has the values that spmd gives, and holds no weights for each device."""

import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from pocketpod.compat import xla
from tests import fold_gradient_programs as programs
from tests import support
from tests.fold_gradient_programs import MODELS, XY, Mapper

pytestmark = pytest.mark.usefixtures("float32_dots")

LONG = pytest.mark.long
MODELS_OF_EACH_KIND = ["scanned", "tied_embedding", "convolutional", "in_bfloat16", "dense"]


def case(model, way, check_vma, *marks):
    name = f"{model}-{way.__name__}-{'checked' if check_vma else 'unchecked'}"
    return pytest.param(MODELS[model], way, check_vma, id=name, marks=marks)


def cases(ways, models):
    """Pairs each way with one of the models. The long form pairs it with all of them."""
    return [
        case(model, way, check_vma, *[LONG] * (j > 0 or check_vma == i % 2))
        for i, way in enumerate(ways)
        for j, model in enumerate(models)
        for check_vma in (True, False)
    ]


SUMMED = [
    *(case(model, programs.outside, i % 2) for i, model in enumerate(MODELS)),
    *(case(model, programs.outside, not i % 2, LONG) for i, model in enumerate(MODELS)),
    *(case(model, programs.scaled_by_share, True) for model in ("recurrent", "with_a_branch")),
    *(case(model, programs.divided_twice, False) for model in MODELS_OF_EACH_KIND[1:]),
    case("tensor_parallel", programs.divided_twice, True),
    *cases(programs.OUTSIDE + programs.LINEAR, MODELS_OF_EACH_KIND),
]


@pytest.fixture(scope="module", autouse=True)
def _pod():
    with support.attached("v5e:8x16"):
        yield


def traced(model, way, check_vma, shape):
    devices = np.random.default_rng(0).permutation(jax.devices())[: np.prod(shape)]
    mesh = Mesh(devices.reshape(shape), XY)
    arguments = model.arguments(mesh)
    return jax.jit(way(model, Mapper(mesh, bool(check_vma)))).trace(*arguments), arguments


@pytest.mark.parametrize(
    ("model", "way", "check_vma"), SUMMED + cases(programs.NOT_LINEAR, ["scanned", "dense"])
)
def test_the_values_are_spmds(model, way, check_vma):
    program, arguments = traced(model, way, check_vma, (3, 2))
    results = []
    for mode in ("fold", "spmd"):
        # With this limit, a gradient for each of six devices is oversized, as a real model's is.
        with support.in_mode(mode, fold_batch_limit=1 << 16):
            results.append(jax.tree.leaves(program.lower().compile()(*arguments)))
    is_rounded = model is MODELS["in_bfloat16"] or way is programs.compressed
    for ours, theirs in zip(*results, strict=True):
        assert (ours.dtype, ours.sharding) == (theirs.dtype, theirs.sharding)
        ours, theirs = (np.float64([s.data for s in x.addressable_shards]) for x in (ours, theirs))
        assert np.isfinite(theirs).all()
        tolerance = (3e-2 if is_rounded else 1e-4) * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


def folded(program):
    """Returns the executable that XLA:CPU makes of the folded program."""
    compiled, compile_module = [], xla.compile_module

    def record(*arguments):
        compiled.append(compile_module(*arguments))
        return compiled[-1]

    # Under this limit nothing is oversized, so no loop over the devices hides their gradients.
    with (
        support.in_mode("fold", fold_batch_limit=1 << 25),
        mock.patch.object(xla, "compile_module", record),
    ):
        program.lower().compile()
    return compiled[-1]


def copies_of_the_weights(model, way, check_vma):
    """Returns the temporary memory of the program for 96 devices, as a multiple of its weights."""
    program, (weights, _) = traced(model, way, check_vma, (48, 2))
    temporary = folded(program).get_compiled_memory_stats().temp_size_in_bytes
    return temporary / sum(array.nbytes for array in weights.values())


@pytest.mark.parametrize(("model", "way", "check_vma"), SUMMED)
def test_no_device_has_its_own_weights_or_gradient(model, way, check_vma):
    assert copies_of_the_weights(model, way, check_vma) < 32


def test_a_gradient_for_each_device_would_show_in_that_measure():
    assert copies_of_the_weights(MODELS["scanned"], programs.clipped_by_norm, True) >= 96


def test_activations_that_are_split_into_few_columns_are_never_transposed():
    model = MODELS["tensor_parallel"]
    mesh = Mesh(np.reshape(jax.devices()[:96], (1, 96)), XY)
    weights, rows = model.arguments(mesh)[0], 37
    step = jax.jit(programs.outside(model, Mapper(mesh, check_vma=True)))
    program = step.trace(weights, np.ones((rows, programs.WIDTH), np.float32))
    text = folded(program).hlo_modules()[0].to_string()
    shapes = [shape.split(",") for shape in re.findall(r"f32\[([\d,]+)\]", text)]
    split = [shape for shape in shapes if {str(rows), "96"} <= set(shape)]
    assert split
    assert all(shape.index(str(rows)) < shape.index("96") for shape in split)
