"""Each mistake gets its finding, with a line and a size, and the remedy removes the finding."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import pocketpod
from benchmarks import cost_accuracy
from pocketpod.analysis import sources
from pocketpod.testing import assert_collectives, assert_fits, assert_no_findings
from tests import layers
from tests.layers import array, mesh_of, training_step

GIB = 2**30
MESH = mesh_of("v5e:2x4", data=4, tensor=2)
LARGE = array(MESH, (32768, 32768), "data", "tensor")
"""An array that takes 512 MiB on a device."""


def findings(function, *arguments, **options):
    return pocketpod.analyze(jax.jit(function, **options).lower(*arguments)).findings


def codes(lowered):
    return [each.code for each in pocketpod.analyze(lowered).findings]


def test_of_the_programs_on_record_only_those_with_a_flaw_have_findings():
    found = {
        name: {each.code for each in analysis.findings}
        for name, analysis in cost_accuracy.analyses().items()
        if analysis.findings and not name.startswith("fsdp_tp")
    }
    replicating = ("dp_bf16", "dp_f32", "dp_bf16_noremat", "dp_noremat_b64")
    assert found == {name: {"replicated-array"} for name in replicating} | {
        "dp_bf16_nodonate": {"replicated-array", "not-donated"},
        "decode_kv_5k": {"memory-tight"},
        "awkward_dims": {"padding"},
    }


def test_optimizer_state_that_is_made_without_shardings_is_replicated():
    def init(params):
        return optax.adam(1e-3).init(params)

    with jax.set_mesh(MESH):  # Without a mesh, JAX would put it all on a single device.
        (found,) = findings(init, LARGE)
    assert (found.code, found.bytes) == ("replicated-array", 4 * GIB)
    assert found.source.startswith(__file__)
    assert re.match(
        r"f32\[32768,32768\] .*mu.* all 8 devices.* 4.0 GiB.*out_shardings", found.message
    )
    state = jax.tree.map(lambda x: LARGE.sharding if x.ndim else None, jax.eval_shape(init, LARGE))
    assert findings(init, LARGE, out_shardings=state) == ()


@pytest.mark.parametrize(("rows", "expected"), [(40_000, []), (42_001, ["replicated-array"])])
def test_a_replicated_argument_counts_from_a_hundredth_of_hbm(rows, expected):
    assert codes(jax.jit(jnp.sum).lower(array(MESH, (rows, 1024)))) == expected


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("across", ["data", "fsdp", "tensor"])
def test_only_the_data_axis_may_cross_slices(across, unroll):
    others = {name: 2 for name in ("data", "fsdp", "tensor") if name != across}
    lowered = training_step(mesh_of("v5e:2x2", 2, **{across: 2}, **others), unroll=unroll)
    found = pocketpod.analyze(lowered).findings
    assert [each.code for each in found] == ([] if across == "data" else ["slow-link"])
    for each in found:
        assert each.source.startswith(layers.__file__)
        assert f"over '{across}'" in each.message
        assert each.bytes > 0


def test_a_loop_over_training_steps_is_no_layer_loop():
    mesh = mesh_of("v5e:2x2", 2, data=8)

    def steps(w, x):
        gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())
        return lax.fori_loop(0, 10, lambda _, w: w - gradient(w), w)

    analysis = pocketpod.analyze(
        jax.jit(steps).lower(array(mesh, (512, 512)), array(mesh, (4096, 512), "data"))
    )
    assert [(each.count, each.crosses_slices) for each in analysis.collectives] == [(10, True)]
    assert analysis.findings == ()


def test_a_gather_that_is_only_split_again_is_a_large_reshard():
    def moved(*spec):
        return lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(MESH, P(*spec))).max(2)

    x = array(MESH, (512, 512, 512), "data")
    function = moved(None, "tensor")
    (found,) = findings(function, x, out_shardings=jax.NamedSharding(MESH, P(None, "tensor")))
    assert found.code == "large-reshard"
    assert found.source == f"{__file__}:{function.__code__.co_firstlineno}"
    assert "gathers f32[512," in found.message
    assert findings(moved(None, "data"), x) == ()


def test_an_argument_that_a_result_replaces_should_be_donated():
    def step(state, batch):
        return {"w": state["w"] * batch.mean()}

    (found,) = findings(step, {"w": LARGE}, array(MESH, (8,)))
    assert (found.code, found.bytes) == ("not-donated", GIB // 2)
    assert found.source.startswith(__file__)
    assert "argument state of jit_step" in found.message
    assert findings(step, {"w": LARGE}, array(MESH, (8,)), donate_argnums=0) == ()
    assert findings(jnp.sum, LARGE) == ()


def test_dimensions_that_fill_their_tiles_badly_are_padding():
    (found,) = findings(jnp.sum, array(MESH, (4 * 129, 129, 129, 129), "data"))
    of_the_scalar = 512 - 4
    assert found.code == "padding"
    assert found.bytes == 4 * 129 * 129 * (136 * 256 - 129 * 129) + of_the_scalar
    assert "f32[516,129,129,129]" in found.message
    assert findings(jnp.sum, array(MESH, (4 * 129, 129, 128, 128), "data")) == ()


@pytest.mark.parametrize(("gib", "is_tight"), [(14, False), (14.5, True), (17, True), (18, False)])
def test_memory_is_tight_within_a_tenth_of_the_limit_on_either_side(gib, is_tight):
    lowered = jax.jit(jnp.sum).lower(array(MESH, (int(gib * 1024), 2**20), "data"))
    assert codes(lowered) == ["memory-tight"] * is_tight


def test_the_warnings_of_sharding_groups_are_findings():
    def tied(x, y):
        return pocketpod.shard_alike(x, y)

    x = array(MESH, (64, 64), "data")
    with pytest.warns(pocketpod.ShardingGroupWarning) as warned:
        (found,) = findings(tied, x, array(MESH, (64, 64), None, "tensor"))
    assert (found.code, found.message) == ("sharding-group", str(warned[0].message))
    assert found.source == f"{__file__}:{tied.__code__.co_firstlineno + 1}"
    assert findings(tied, x, x) == ()


def test_assert_fits_shows_the_analysis_and_can_ask_for_headroom():
    def summing(gib):
        return jax.jit(jnp.sum).lower(array(MESH, (gib * 1024, 2**20), "data"))

    assert assert_fits(summing(12), headroom=0.2).memory.argument_bytes == 12 * GIB
    with pytest.raises(AssertionError, match="leaves less than 30% of HBM free"):
        assert_fits(summing(12), headroom=0.3)
    with pytest.raises(AssertionError, match=r"(?s)does not fit.*16.0 GiB +f32\[16384,1048576\]"):
        assert_fits(pocketpod.analyze(summing(16)))
    with pytest.raises(ValueError, match=r"such as 0.1, and not 10"):
        assert_fits(summing(1), headroom=10)


def test_assert_no_findings_lists_those_that_are_not_ignored():
    lowered = jax.jit(jnp.sin).lower(LARGE)
    with pytest.raises(AssertionError, match=r"(?s)1 finding:.*not-donated at .*donate_argnums"):
        assert_no_findings(lowered, ignore="padding")
    assert assert_no_findings(lowered, ignore=["padding", "Not_Donated"]).findings
    with pytest.raises(ValueError, match="no finding 'donated'"):
        assert_no_findings(lowered, ignore="donated")
    with pytest.raises(RuntimeError, match="keeps no record"):
        assert_no_findings()


def test_assert_collectives_checks_kinds_counts_and_bytes():
    step = pocketpod.analyze(training_step(mesh_of("v5e:2x2", 2, data=2, fsdp=4)))
    between = 2 * layers.LAYERS * 2 * layers.WIDTH * layers.HIDDEN // 4 + 4
    kinds = {"all_gather": 4 * layers.LAYERS, "all-reduce": None, "reduce-scatter": None}
    assert_collectives(step, kinds, max_bytes="1GiB", max_bytes_between_slices=between)
    assert_collectives(step, set(kinds))
    for arguments, message in [
        ({"expected": kinds | {"all_gather": 3}}, "24 x all-gather, not 3"),
        ({"expected": ["all-gather", "all-reduce"]}, "12 x reduce-scatter, not 0"),
        ({"expected": [*kinds, "all-to-all"]}, "0 x all-to-all, not some"),
        ({"expected": {}}, "24 x all-gather, not 0"),
        ({"max_bytes": "1 MB"}, "of collectives, above 1,000,000 B"),
        ({"max_bytes_between_slices": between - 1}, "of collectives between slices"),
        ({"max_bytes_between_slices": 0}, r"(?s)above 0 B.*across slices +\S*layers.py:\d+"),
    ]:
        with pytest.raises(AssertionError, match=message):
            assert_collectives(step, **arguments)
    with pytest.raises(ValueError, match="no collective 'psum'"):
        assert_collectives(step, "psum")
    with pytest.raises(TypeError, match="needs expected"):
        assert_collectives(step)


def test_a_transposed_temporary_is_free_to_take_the_layout_that_pads_least():
    def layers(weights):
        stacked = jnp.transpose(2 * weights, (1, 2, 0))
        return lax.scan(lambda total, w: (total + w.sum(), None), 0.0, stacked)[0]

    weights = array(MESH, (32, 80, 28672))
    analysis = pocketpod.analyze(jax.jit(layers).lower(weights))
    assert analysis.memory.padding_bytes < 4096


def test_a_module_that_is_all_installed_has_its_own_line_and_not_that_of_runpy():
    frames = [("/env/site-packages/maxtext/train.py", 12), ("<frozen runpy>", 88)]
    assert sources.innermost(frames) == "/env/site-packages/maxtext/train.py:12"
