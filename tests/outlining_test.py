"""An unrolled initializer costs what its distinct draws do, and stays the same program."""

import contextlib
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from pocketpod.compat import xla
from pocketpod.compiler import outlining
from tests import support
from tests.support import mesh_on

COUNT = 20
SHAPE = (16, 256)
SPECS = (P("x", "y"), P(None, "y"))


def keys_of(key):
    return jax.random.split(key, COUNT)


def split(key):
    return [jax.random.normal(each, SHAPE) * 0.02 for each in keys_of(key)]


def few_bits(key):
    return [jax.random.bits(each, SHAPE) for each in jax.random.split(key, 12)]


def chained(key):
    weights = []
    for _ in range(COUNT):
        key, own = jax.random.split(key)
        weights.append(jax.random.uniform(own, SHAPE, jnp.bfloat16))
    return weights


def folded_in_and_scaled_by_depth(key):
    def draw(i):
        return jax.random.uniform(jax.random.fold_in(key, i), SHAPE) / (i + 1)

    return [*map(draw, range(COUNT))]


def quantized(key):
    def layer(own):
        weight = jax.random.uniform(own, SHAPE)
        scale = jnp.abs(weight).max(0, keepdims=True)
        return weight - weight.mean(), (weight > scale / 2).astype(jnp.int8), jnp.zeros(SHAPE)

    return [*itertools.chain.from_iterable(map(layer, keys_of(key)))]


def jit_for_each_layer(key):
    layer = jax.jit(lambda own: [jax.random.bits(each, SHAPE) for each in jax.random.split(own)])
    return [*itertools.chain.from_iterable(map(layer, keys_of(key)))]


def jit_around_all(key):
    return jax.jit(split)(key)


def loops_of_different_lengths(key):
    def draw(trips, own):
        start = 0, jax.random.uniform(own, SHAPE)
        return jax.lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] * 2), start)[1]

    return [*map(draw, itertools.count(1), keys_of(key))]


def alike_but_for_one_op(key):
    changes = itertools.cycle([jnp.sin, jnp.cos, lambda x: x[::-1], lambda x: x[:, ::-1]])
    keys = jax.random.split(key, 2 * COUNT)
    return [next(changes)(jax.random.uniform(each, SHAPE)) for each in keys]


def with_a_large_temporary(key):
    def draw(own):
        tiled = jax.lax.optimization_barrier(jnp.tile(jax.random.uniform(own, SHAPE), (64, 1)))
        return tiled.reshape(64, *SHAPE).max(0)

    return [*map(draw, keys_of(key))]


def same_array_twice(key):
    return split(key) * 2


INITIALIZERS = [
    split,
    chained,
    folded_in_and_scaled_by_depth,
    quantized,
    jit_for_each_layer,
    jit_around_all,
    loops_of_different_lengths,
    alike_but_for_one_op,
    with_a_large_temporary,
    same_array_twice,
]


def sharded(init, mesh, place=lambda sharding: sharding, specs=SPECS):
    """Shards the results by each of `specs`, in equal parts."""
    count = len(jax.eval_shape(init, jax.random.key(0)))
    parts = (specs[len(specs) * i // count] for i in range(count))
    shardings = [place(NamedSharding(mesh, spec)) for spec in parts]
    return jax.jit(init, out_shardings=shardings)


def key_on(mesh):
    return support.shard(jax.random.key(7), mesh)


def is_outlined(compiled):
    return "pocketpod_outlined" in compiled.as_text()


@contextlib.contextmanager
def whole():
    """Partitions and runs programs whole within the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outlining, "outline", lambda *_: None)
        jax.clear_caches()
        yield
    jax.clear_caches()


def assert_same_estimate(function, *arguments):
    def facts():
        compiled = function.lower(*arguments).compile()
        return compiled, pocketpod.analyze(compiled), compiled.output_formats

    with whole():
        unoutlined, expected, expected_formats = facts()
    compiled, ours, formats = facts()
    flops = [each.cost_analysis()["flops"] for each in (compiled, unoutlined)]
    assert flops[0] == pytest.approx(flops[1], rel=0.1)
    assert formats == expected_formats
    assert ours.memory.argument_bytes == expected.memory.argument_bytes
    assert ours.memory.output_bytes == expected.memory.output_bytes
    # Each key that passes between two functions is stored, in a tile of its own. In the whole
    # program, XLA lets all draws of one shape share their two arrays of counters.
    counters_bytes = 2 * 4 * math.prod(SHAPE)
    excess = ours.memory.temp_bytes - expected.memory.temp_bytes
    assert -counters_bytes - 2048 <= excess <= 2 * COUNT * 1024
    assert ours.flops == pytest.approx(expected.flops, rel=0.03)
    assert ours.seconds["network"] == pytest.approx(expected.seconds["network"])
    assert ours.unknown_loops == expected.unknown_loops
    return compiled


@pytest.fixture(scope="module", autouse=True)
def _dry():
    with support.attached("v5e-8", mode="dry", dry_limit=4 * 2**20, dry_reads="error"):
        yield


@pytest.mark.parametrize("init", INITIALIZERS)
def test_the_values_are_the_cpu_backends_and_the_estimate_is_the_whole_programs(init):
    mesh, cpu = mesh_on(), mesh_on("cpu")
    compiled = assert_same_estimate(sharded(init, mesh), key_on(mesh))
    assert is_outlined(compiled)
    support.assert_same_shards(compiled(key_on(mesh)), sharded(init, cpu)(key_on(cpu)))


@pytest.mark.parametrize(
    "place",
    [
        lambda sharding: sharding.with_memory_kind("pinned_host"),
        lambda sharding: Format(Layout((1, 0)), sharding),
        lambda sharding: None,
    ],
    ids=["host", "layout", "unspecified"],
)
def test_results_are_placed_as_in_the_whole_program(place):
    mesh = mesh_on()
    compiled = assert_same_estimate(sharded(split, mesh, place), key_on(mesh))
    assert is_outlined(compiled)
    np.testing.assert_allclose(compiled(key_on(mesh))[-1], split(jax.random.key(7))[-1], 1e-6)


@pytest.mark.parametrize("how", ["explicit", "constraint", "inner jit"])
def test_shardings_from_within_reach_the_results(how):
    mesh = mesh_on(axis_type=AxisType.Explicit if how == "explicit" else AxisType.Auto)
    sharding = NamedSharding(mesh, SPECS[0])
    init = {
        "explicit": lambda key: [
            jax.random.normal(each, SHAPE, out_sharding=sharding) for each in keys_of(key)
        ],
        "constraint": lambda key: jax.lax.with_sharding_constraint(split(key), sharding),
        "inner jit": lambda key: jax.jit(split, out_shardings=sharding)(key)[::-1],
    }[how]
    with jax.set_mesh(mesh):
        compiled = assert_same_estimate(jax.jit(init), key_on(mesh))
    assert is_outlined(compiled)
    assert all(each.is_equivalent_to(sharding, 2) for each in compiled.output_shardings)


def test_gspmd_keeps_its_own_estimate():
    mesh = mesh_on()
    with jax._src.config.use_shardy_partitioner(False):
        weights = assert_same_estimate(sharded(split, mesh), key_on(mesh))(key_on(mesh))
    np.testing.assert_allclose(weights, split(jax.random.key(7)), 1e-6)


def test_a_program_for_one_device_may_have_no_arguments():
    compiled = assert_same_estimate(jax.jit(lambda: split(jax.random.key(7))))
    assert is_outlined(compiled)
    np.testing.assert_allclose(compiled(), split(jax.random.key(7)), 1e-6)


def test_the_key_may_be_among_the_results():
    mesh = mesh_on()
    shardings = NamedSharding(mesh, SPECS[0]), NamedSharding(mesh, P())
    init = jax.jit(lambda key: (split(key), key), out_shardings=shardings)
    compiled = assert_same_estimate(init, key_on(mesh))
    assert is_outlined(compiled)
    weights, key = compiled(key_on(mesh))
    assert jax.random.key_data(key).tolist() == [0, 7]
    np.testing.assert_allclose(weights, split(jax.random.key(7)), 1e-6)


def test_a_sharded_scalar_still_propagates_its_sharding():
    mesh = mesh_on()
    init = jax.jit(lambda key, pair: [pair * 2, *split(key)])
    pair = support.shard(np.ones(2, np.float32), mesh, "x")
    doubled = assert_same_estimate(init, key_on(mesh), pair)(key_on(mesh), pair)[0]
    assert doubled.sharding.is_equivalent_to(pair.sharding, 1)
    assert doubled.tolist() == [2, 2]


def test_weights_that_depend_on_each_other_in_a_circle_are_computed():
    def init(key):
        weights = few_bits(key)
        return [x - y.max() for x, y in zip(weights, [*weights[1:], weights[0]], strict=True)]

    key = jax.random.key(7)
    np.testing.assert_array_equal(jax.jit(init)(key), init(key))


@pytest.mark.parametrize("mode", ["dry", "fold"])
def test_the_linked_view_runs_on_keys_whose_replicas_differ(mode):
    def program(mesh):
        seeds = [jax.device_put(np.uint32([0, i]), d) for i, d in enumerate(mesh.devices.flat)]
        key = jax.make_array_from_single_device_arrays((2,), NamedSharding(mesh, P()), seeds)
        return sharded(few_bits, mesh, specs=SPECS[1:])(key)

    with support.in_mode(mode):
        lowered = sharded(few_bits, mesh_on(), specs=SPECS[1:]).lower(np.uint32([0, 0]))
        assert is_outlined(lowered.compile())
        support.assert_folds_like_cpu(program)


def test_a_dry_run_leaves_out_what_is_big_or_comes_from_an_uncomputed_argument():
    def init(key, scale):
        shapes = [(8,), (1024, 512), (2048, 1024)] * COUNT
        weights = [*map(jax.random.uniform, jax.random.split(key, len(shapes)), shapes)]
        return [*weights[:-3], weights[-3] * scale, weights[-1].sum()]

    compiled = jax.jit(init).lower(jax.random.key(7), jnp.float32(2)).compile()
    assert is_outlined(compiled)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = init(jax.random.key(7), 2.0)
    for scale, missing in ((jnp.float32(2), [2, -1]), (jnp.ones((2048, 1024)).sum(), [2, -2, -1])):
        weights = compiled(jax.random.key(7), scale)
        for i in (0, 1, 2, 3, 4, -2, -1):
            if i in missing:
                with pytest.raises(jax.errors.JaxRuntimeError, match="was not computed"):
                    np.asarray(weights[i])
            else:
                np.testing.assert_array_equal(weights[i], expected[i])


def test_xla_sees_as_many_modules_and_draws_for_a_deep_model_as_for_a_shallow_one(monkeypatch):
    def init(layers, key):
        shapes = [(8,), (2048, 1024)] * layers
        return [*map(jax.random.normal, jax.random.split(key, len(shapes)), shapes)]

    def work(layers):
        key, seen, compile_module = jax.random.key(0), [], xla.compile_module
        with monkeypatch.context() as patch:
            patch.setattr(
                xla, "compile_module", lambda m, *a: seen.append(str(m)) or compile_module(m, *a)
            )
            jax.device_get(jax.jit(functools.partial(init, layers))(key)[::2])
        return len(seen), sum(text.count("call @") + text.count("xor") for text in seen)

    assert work(10) == work(40)


def test_each_weight_keeps_its_own_source_line():
    def init(key):
        first = [jax.random.normal(each, (1024, 128)) for each in keys_of(key)[:5]]
        return first + [jax.random.normal(each, (1024, 128)) for each in keys_of(key)[5:]]

    def lines():
        largest = pocketpod.analyze(jax.jit(init).lower(jax.random.key(0))).memory.largest
        return [(each.name, each.source) for each in largest]

    with whole():
        expected = lines()
    assert lines() == expected
    assert len({source for _, source in expected}) == 2


def test_a_saved_executable_keeps_its_estimate_and_its_values():
    compiled = sharded(split, mesh_on()).lower(key_on(mesh_on())).compile()
    saved = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(
        *saved, execution_devices=[*mesh_on().devices.flat]
    )
    assert pocketpod.analyze(loaded) == pocketpod.analyze(compiled)
    support.assert_same_shards(loaded(key_on(mesh_on())), compiled(key_on(mesh_on())), 0)
