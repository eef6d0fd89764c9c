"""Compiler options that only a TPU has."""

import jax
import jax.numpy as jnp
import pytest

from tests import support

SCRIPT = """
import jax, numpy as np
from jax.experimental import serialize_executable, topologies
options = {
    "xla_tpu_scoped_vmem_limit_kib": 98304,
    "xla_tpu_enable_latency_hiding_scheduler": True,
    "xla_enable_async_all_gather": "true",
    "xla_sc_disable_megacore_partitioning": "true",
    "megascale_graph_hang_threshold": "5m",
}
x = jax.device_put(np.arange(8.0), jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x")))
print(jax.jit(lambda x: x.sum(), compiler_options=options)(x))
compiled = jax.jit(lambda x: x.max()).lower(x).compile({"xla_jf_spmd_threshold": 1})
print(serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))(x))
mesh = jax.sharding.Mesh(topologies.get_topology_desc("v4-8").devices, "x")
away = jax.NamedSharding(mesh, jax.P())
jax.jit(lambda: 1, out_shardings=away, compiler_options=options).lower().compile()
"""


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
def test_they_are_ignored_with_one_note(mode):
    result = support.python("-W", "error", "-c", SCRIPT, POCKETPOD_MODE=mode)
    assert result.stdout.split() == ["28.0", "7.0"], result.stderr
    assert result.returncode == 0, result.stderr
    (note,) = (line for line in result.stderr.splitlines() if "DRY RUN" not in line)
    assert "TPU-only compiler options are ignored" in note
    assert note.endswith("and 2 more.")


def test_in_xla_flags_they_are_dropped_and_the_others_stay(tmp_path):
    flags = f"--xla_tpu_a=true --xla_dump_to={tmp_path} --xla_tpu_b='x y' --xla_jf_c"
    code = "import jax, os, sys; os.environ['XLA_FLAGS'] = sys.argv[1]; print(jax.numpy.sin(0.0))"
    result = support.python("-c", code, flags)
    assert result.stdout == "0.0\n", result.stderr
    assert "ignored: xla_tpu_a, xla_tpu_b, xla_jf_c." in result.stderr
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["xla_dump_too", "tpu_flag"])
def test_a_mistyped_option_is_still_refused(name):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"No such compile option: '{name}'"):
        jax.jit(jnp.sin, compiler_options={name: True})(1.0)
