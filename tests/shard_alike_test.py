"""pocketpod.shard_alike, by the shardings that come out, on each executor and the cpu backend."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod import shard_alike
from tests.support import in_mode, matrix, mesh_on, output_of, shard

XY = ("x", "y")
zeros = functools.partial(jnp.zeros, dtype=float)


@pytest.fixture(scope="module", params=["cpu", "spmd", "fold"])
def mesh(request):
    with in_mode("fold" if request.param == "fold" else "spmd"):
        yield mesh_on("cpu" if request.param == "cpu" else "pocketpod")


@pytest.fixture
def x(mesh):
    return shard(matrix(8, 16), mesh, *XY)


def assert_sharded(array, mesh, *spec):
    expected = NamedSharding(mesh, P(*spec))
    assert array.sharding.is_equivalent_to(expected, array.ndim), array.sharding


def instructions(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return sorted(re.findall(r" = (\S+\]).* ([a-z-]+)\(", text))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_trees_come_back_unchanged_and_sharded_alike(mesh, x, wrap):
    def tie(tree):
        counts = jax.tree.map(lambda x: jnp.arange(x.size).reshape(x.shape), tree)
        return shard_alike(counts, tree, jax.tree.map(lambda x: np.ones(x.shape, bool), tree))

    tree = {"w": x, "rest": [shard(np.arange(8), mesh, "y"), None, shard(np.float32(3), mesh)]}
    counts, same, flags = wrap(tie)(tree)
    for result in (counts, same, flags):
        assert_sharded(result["w"], mesh, *XY)
        assert_sharded(result["rest"][0], mesh, "y")
    jax.tree.map(np.testing.assert_array_equal, same, tree)
    np.testing.assert_array_equal(counts["w"], np.arange(128).reshape(8, 16))


@pytest.mark.parametrize(
    ("dims", "shapes", "specs"),
    [
        ("i j, j, i", [(16,), (8,)], [("y",), ("x",)]),
        ("i j, j i", [(16, 8)], [("y", "x")]),
        ("i j, k j l, l i", [(4, 16, 2), (2, 8)], [(None, "y"), (None, "x")]),
        ("... j, _ ... j", [(4, 8, 16)], [(None, "x", "y")]),
    ],
)
def test_dims_ties_single_dimensions_at_no_cost(mesh, x, dims, shapes, specs):
    def tie(x):
        return shard_alike(x, *map(zeros, shapes), dims=dims)[1:]

    def pin(x):
        shardings = [NamedSharding(mesh, P(*spec)) for spec in specs]
        return lax.with_sharding_constraint([*map(zeros, shapes)], shardings)

    for result, spec in zip(jax.jit(tie)(x), specs, strict=True):
        assert_sharded(result, mesh, *spec)
    used = lambda f: lambda x: (x + 1, *f(x))  # noqa: E731
    assert instructions(used(tie), x) == instructions(used(pin), x)


def test_shardings_flow_from_vectors_to_a_constant_matrix(mesh):
    rows, columns = shard(np.ones(8), mesh, "y"), shard(np.ones(4), mesh, "x")
    tie = jax.jit(lambda *vectors: shard_alike(zeros((8, 4)), *vectors, dims="i j, i, j")[0])
    assert_sharded(tie(rows, columns), mesh, "y", "x")


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.float8_e4m3fn, jnp.complex64])
def test_dimensions_of_any_type_are_tied(mesh, x, dtype):
    result = jax.jit(lambda x: shard_alike(x, jnp.ones((16, 2), dtype), dims="i j, j k")[1])(x)
    assert_sharded(result, mesh, "y")
    assert result.dtype == dtype


def test_keys_are_tied_without_their_hidden_dimension(mesh, x):
    def keys_like(x):
        return shard_alike(x, jax.random.split(jax.random.key(0), x.shape))[1]

    assert_sharded(jax.jit(keys_like)(x), mesh, *XY)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_derivatives_are_sharded_like_their_values(mesh, x, wrap):
    def loss(w, v, x):
        _, w, v = shard_alike(x, w, v, dims="i j, i j, j")
        return 3 * w.sum() + 2 * v.sum()

    w, v = wrap(lambda x: jax.grad(loss, (0, 1))(zeros((8, 16)), zeros(16), x))(x)
    assert_sharded(w, mesh, *XY)
    assert_sharded(v, mesh, "y")
    np.testing.assert_array_equal(w, np.full((8, 16), 3))
    np.testing.assert_array_equal(v, np.full(16, 2))

    def tangent(x):
        return jax.jvp(lambda w: shard_alike(x, w)[1], [zeros((8, 16))], [jnp.ones((8, 16))])[1]

    assert_sharded(wrap(tangent)(x), mesh, *XY)


def test_second_derivatives_and_integer_members():
    def loss(a, b):
        a, b, count = shard_alike(a, b, jnp.arange(3))
        return (a**3 * b * count).sum()

    a, b = np.float32([1, 2, 3]), np.float32([4, 5, 6])
    np.testing.assert_allclose(jax.hessian(loss)(a, b), np.diag(6 * a * b * np.arange(3)))
    transposed = jax.linear_transpose(shard_alike, a, b)((b, a))
    np.testing.assert_array_equal(transposed, (b, a))


def test_the_gradient_of_a_scan_computes_no_more_for_being_tied(mesh, x):
    def gradient(tie):
        def step(carried, _):
            return tie(2 * carried, x_like())[0], None

        x_like = lambda: lax.with_sharding_constraint(zeros((8, 16)), x.sharding)  # noqa: E731
        return jax.grad(lambda x: jnp.sin(lax.scan(step, x, length=5)[0]).sum())

    with in_mode("spmd"):  # Only there does the text show what XLA makes of a loop's unused state.
        assert instructions(gradient(shard_alike), x) == instructions(gradient(lambda *xs: xs), x)


@pytest.mark.parametrize(
    ("axes", "shape", "spec"),
    [
        ((0, 0), (8, 16), XY),
        ((0, 1), (16, 8), XY[::-1]),
        ((1, None), (8,), ("x",)),
        ((None, 1), (8, 2, 16), ("x", None, "y")),
    ],
)
def test_vmap(mesh, x, axes, shape, spec):
    tie = jax.vmap(lambda x, y: shard_alike(x, y)[1], axes, axes[1])
    result = jax.jit(lambda x: tie(x, jnp.ones(shape)))(x)
    assert result.shape == shape
    assert_sharded(result, mesh, *spec)


def like(x):
    return shard_alike(x, zeros(x.shape))[1]


def scanned_like(x, _):
    return x, like(x)


WRAPPERS = {
    "plain": like,
    "remat": jax.checkpoint(like),
    "scan": lambda x: lax.scan(scanned_like, x, length=2)[1][1],
    "cond": lambda x: lax.cond(x[0, 0] > 0, like, like, x),
    "jit": jax.jit(like),
    "jit in a jit": jax.jit(lambda x, inner=jax.jit(like): inner(x)),  # noqa: B008
    "inlined jit": jax.jit(like, inline=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_two_calls_never_share_a_group(mesh, x, wrapper):
    function = WRAPPERS[wrapper]
    a, b = jax.jit(lambda a, b: (function(a), function(b)))(x, shard(x, mesh, "y", "x"))
    assert_sharded(a, mesh, "x", "y")
    assert_sharded(b, mesh, "y", "x")


def test_an_exported_function_shares_no_group_with_its_caller(mesh, x):
    platforms = [mesh.devices.flat[0].client.platform]
    exported = jax.export.export(jax.jit(like), platforms=platforms)(x)
    caller = jax.jit(functools.wraps(like)(lambda a, b: (exported.call(a), like(b))))
    assert_sharded(caller(x, shard(x, mesh, "y", "x"))[1], mesh, "y", "x")


def test_exported_functions_share_no_groups_with_each_other(mesh, x):
    def export(function, x):
        return jax.export.export(jax.jit(function), platforms=[mesh.devices[0, 0].client.platform])(
            x
        ).call

    arguments = [x, shard(x, mesh, "y", "x"), shard(matrix(16, 8), mesh, *XY)]
    calls = [export(like, argument) for argument in arguments]
    results = jax.jit(lambda *xs: [call(x) for call, x in zip(calls, xs, strict=True)])(*arguments)
    for result, argument in zip(results, arguments, strict=True):
        assert_sharded(result, mesh, *argument.sharding.spec)


def test_outside_jit_the_first_that_is_sharded_moves_the_others(mesh, x):
    line = Mesh(mesh.devices.ravel(), "z")
    others = [
        shard(np.arange(16), mesh, "x"),
        shard(np.arange(16), line, "z"),
        jax.device_put(np.arange(16), mesh.devices[0, 1]),
    ]
    first, _, *moved = shard_alike(shard(np.arange(16), mesh), x, *others, dims="j, i j, j, j, j")
    for vector in (first, *moved):
        assert_sharded(vector, mesh, "y")
        np.testing.assert_array_equal(vector, np.arange(16))
    with jax.set_mesh(mesh):
        assert_sharded(like(x), mesh, *XY)


def test_inside_shard_maps(mesh, x):
    partly = jax.shard_map(like, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    partly = jax.jit(partly)
    for result in jax.jit(lambda x: (partly(x), partly(x + 1)))(x):
        assert_sharded(result, mesh, *XY)

    @jax.shard_map(mesh=mesh, in_specs=P(*XY), out_specs=P(*XY))
    def fully(x):
        x, column = shard_alike(x, jnp.ones(4), dims="i j, i")
        return x * column[:, None]

    np.testing.assert_array_equal(jax.jit(fully)(x), x)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_on_explicit_axes_the_first_one_decides(mesh, wrap):
    mesh = Mesh(mesh.devices, XY, axis_types=(AxisType.Explicit,) * 2)
    x, other = shard(matrix(8, 16), mesh, *XY), shard(matrix(8, 16), mesh, "y")
    with jax.set_mesh(mesh):
        _, moved, made = wrap(lambda x, y: shard_alike(x, y, zeros((8, 16))))(x, other)
        _, partly = wrap(lambda x, y: shard_alike(x, y, dims="i j, k j"))(x, other)
        gradient = wrap(jax.grad(lambda y, x: shard_alike(x, y)[1].sum()))(other, x)
    assert_sharded(moved, mesh, *XY)
    assert_sharded(made, mesh, *XY)
    assert_sharded(partly, mesh, None, "y")
    assert_sharded(gradient, mesh, "y")
    np.testing.assert_array_equal(moved, matrix(8, 16))
    assert_sharded(shard_alike(x, np.ones((8, 16)))[1], mesh, *XY)


def test_explicit_and_auto_axes_together(mesh):
    mesh = Mesh(mesh.devices, XY, axis_types=(AxisType.Explicit, AxisType.Auto))
    with jax.set_mesh(mesh):
        assert_sharded(jax.jit(like)(shard(matrix(8, 16), mesh, *XY)), mesh, *XY)


def test_the_text_is_the_same_each_time_and_in_every_process():
    code = """
        import sys, jax, pocketpod
        lower = lambda n: jax.jit(pocketpod.shard_alike).lower(*[jax.numpy.ones(n)] * 2)
        [lower(n) for n in range(2, int(sys.argv[1]))]
        print(lower(9).as_text())
    """
    text = output_of(code, "2", JAX_PLATFORMS="cpu")
    assert text.count("sdy.sharding_group") == 2
    assert output_of(code, "5", JAX_PLATFORMS="cpu") == text


@pytest.mark.parametrize(
    "dims", ["i j, j", "ij,j", " i  j ,j ,", "rows cols, cols", ["i j", "j"], "...j, j", "_ j, j"]
)
def test_dims_as_people_type_them(dims):
    x = shard(matrix(8, 16), mesh_on(), *XY)
    assert_sharded(shard_alike(x, np.ones(16), dims=dims)[1], mesh_on(), "y")


A, B = np.ones((2, 3)), np.ones(3)


@pytest.mark.parametrize(
    ("trees", "dims", "message"),
    [
        ([[A, A]], None, "two or more arrays or pytrees, and got 1"),
        (
            [{"a": A}, {"a": A, "b": A}],
            None,
            "argument 1['b'] is a leaf and argument 0['b'] is not",
        ),
        ([[A, A], [A, None]], None, "argument 0[1] is a leaf and argument 1[1] is not"),
        ([[A], (A,)], None, "argument 1 is PyTreeDef((*,))"),
        ([{"w": A}, {"w": B}], None, "0['w'] has shape (2, 3) and argument 1['w'] has shape (3,)"),
        ([A, B, "i j, j"], None, "argument 2 is a str"),
        ([A, B], "i j", "has names for 1 arguments, and there are 2"),
        ([A, B], "i j -> j, j", "has '-'"),
        ([A, B], 3, "must be a string"),
        ([{"w": A}, {"w": B}], "i j, i j", "argument 1['w'] has shape (3,), and dims="),
        ([A, B], "i j, i", "the dimension 'i' has the lengths 2 and 3"),
        ([A, B], "i i, i", "has 'i' twice for argument 0"),
        ([A, B], "i j, k", "ties no dimension of argument 0"),
    ],
)
def test_what_does_not_match_is_named(trees, dims, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        shard_alike(*trees, dims=dims)
