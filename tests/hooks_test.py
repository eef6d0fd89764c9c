"""The hooks into JAX: which there are, and when each is installed."""

import itertools
import pkgutil
import types
from pathlib import Path

import jax
import pytest

from pocketpod.compat import hooks, observation
from pocketpod.compat.patching import Feature, Hook, Installer
from tests.support import output_of

# Each hook is a liability at the next release of JAX, so adding one should be a decision.
EXPECTED = {
    Feature.PLUGIN: """
        compile_or_get_cached is_cache_used cost_analysis emit_python_callback emit_python_callback
        fancy_primitive_batchers primitive_transposes _get_physical_tpu_mesh
        create_hybrid_device_mesh _make_compile_only_devices _init_backend initialize shutdown
        update_thread_guard_global_state lower_jaxpr_to_fun""",
    Feature.POD: """
        get_cache_key get_executable_and_time deserialize_executable load devices make_cpu_client
        make_gloo_tcp_collectives _device_put_sharding_impl batched_device_put shard_args
        shard_device_array _single_device_array_to_np_array_did_copy _to_np_array_did_copy
        _copy_single_device_array_to_host_async batched_copy_to_host_async _to_dlpack
        __dlpack_device__ on_device_size_in_bytes block_until_ready
        stop_and_export export_to_xprof _write_perfetto_trace_file""",
    Feature.COMPILE_ONLY: """
        batched_device_put _get_cross_compile_backend unsafe_call _batched_device_put_impl
        make_array_from_single_device_arrays""",
    Feature.POSING: """
        platform default_backend canonicalize_platform make_pjrt_tpu_topology backends update
        lower lower_jaxpr_to_module build_mlir_module_helper""",
    Feature.DRY_RUN: """
        _value _constant_handlers shard_sharded_device_array_slow_path batched_device_put
        _check_special __iter__ __reversed__ copy_to_host_async assert_equal _device_put_impl
        shard_args _get_fastpath_data array array make_array_from_callback
        make_array_from_callback""",
    Feature.AS_HOST: "_handle_array_process_allgather broadcast_one_to_all",
    Feature.ORBAX: "_deserialize_arrays _read_array_index_and_device_put _read_shard serialize",
    Feature.ORBAX_SAFETENSORS: "_load _plan_sharded_tensor",
    Feature.ARRAY_SERIALIZATION: "_create_async_array_from_callback",
    Feature.SAFETENSORS: "__init__ get_tensor get_tensors get_slice",
    Feature.REPORT: "_value compile",
    Feature.FORKED: "__call__ block_until_ready batched_block_until_ready",
    Feature.COLOCATED_PYTHON: "_colocated_cpu_devices_cached_fallback_to_cpu_backend",
    Feature.TPU_INTERPRETER: "_run_jaxpr futures",
    Feature.SHARD_ALIKE: "_cached_lowering_miss _lower_jaxpr_to_fun_cached _lowerings",
}

PRELUDE = """
import jax, pocketpod
from jax.experimental import topologies
def show():
    from pocketpod.compat import hooks
    print(*sorted({h.features.name for h in hooks.INSTALLER.installed() if len(h.features) == 1}))
"""


def short_name(hook):
    return hook.target.partition("[")[0].replace(":", ".").rpartition(".")[2]


def test_the_list_of_hooks_is_pinned():
    listed = {f: [short_name(h) for h in hooks.TABLE if f in h.features] for f in Feature}
    assert listed == {feature: names.split() for feature, names in EXPECTED.items()}


def test_every_wrapper_exists():
    assert all(callable(pkgutil.resolve_name(f"pocketpod.compat.{h.wrapper}")) for h in hooks.TABLE)


def test_shard_alike_on_another_backend_loads_no_other_features_wrappers():
    code = "import sys; pocketpod.shard_alike(*jax.numpy.ones((2, 8))); print(*sys.modules)"
    loaded = output_of(PRELUDE + code, JAX_PLATFORMS="cpu").split()
    wrappers = {f"pocketpod.compat.{hook.wrapper.partition(':')[0]}" for hook in hooks.TABLE}
    assert wrappers.intersection(loaded) == {"pocketpod.compat.lowering_caches"}


def test_no_target_is_wrapped_twice():
    def identity(hook):
        path, _, key = hook.target.partition("[")
        module, _, attribute = path.partition(":")
        owner, _, name = attribute.rpartition(".")
        return id(pkgutil.resolve_name(f"{module}:{owner}")), name, key

    assert len({*map(identity, hooks.TABLE)}) == len(hooks.TABLE)


def test_hooks_are_installed_as_their_features_are_used():
    code = """
pocketpod.configure(); show()
jax.devices(); show()
topologies.get_topology_desc("v4-8", "pocketpod"); show()
import jax.experimental.colocated_python; show()
pocketpod.shard_alike(jax.numpy.ones(8), jax.numpy.ones(8)); show()
"""
    lines = output_of(PRELUDE + code, JAX_PLATFORMS=None, POCKETPOD_POSE_AS_TPU="0").splitlines()
    added = [{*now.split()} - {*before.split()} for before, now in itertools.pairwise(["", *lines])]
    assert added == [{"PLUGIN"}, {"POD"}, {"COMPILE_ONLY"}, {"COLOCATED_PYTHON"}, {"SHARD_ALIKE"}]


def test_the_settings_add_their_hooks_and_compile_only_use_adds_none_for_a_pod(tmp_path):
    code = 'topologies.get_topology_desc("v4-8", "pocketpod"); show()'
    variables = {"POCKETPOD_MODE": "dry", "POCKETPOD_REPORT": str(tmp_path)}
    output = output_of(PRELUDE + code, JAX_PLATFORMS="cpu", **variables)
    assert output == "COMPILE_ONLY DRY_RUN PLUGIN POSING REPORT"


def test_jax_has_the_functions_and_locals_that_are_looked_for_on_the_stack():
    def functions(code):
        for each in code.co_consts:
            if isinstance(each, types.CodeType):
                yield each
                yield from functions(each)

    root = Path(jax.__file__).parent
    files = ["_src/array.py", "_src/pjit.py", "experimental/multihost_utils.py"]
    found = [f for name in files for f in functions(compile((root / name).read_text(), "", "exec"))]
    readers = {observation.CONSTANT_READER, *observation.CAREFUL_READERS}
    assert readers <= {each.co_name for each in found}
    (call,) = (each for each in found if each.co_name == observation.JIT_CALL)
    assert {*call.co_varnames, *call.co_freevars} >= observation.JIT_CALL_LOCALS


class Library:
    @staticmethod
    def double(x):
        return 2 * x


def add_context(context, original, x):
    return original(x) + context


def take_y(original, y):
    return 0


def test_a_hook_is_installed_only_if_all_of_its_batch_fit_and_can_be_turned_off():
    target = f"{__name__}:Library.double"
    fitting = Hook(Feature.POD, target, "hooks_test:add_context", "")
    unfit = Hook(Feature.DRY_RUN, target, "hooks_test:take_y", "")
    installer = Installer([fitting, unfit], "tests")
    with pytest.raises(AttributeError, match=r"double takes \(x\), not \(y\)"):
        installer.enable(Feature.POD | Feature.DRY_RUN, 100)
    assert Library.double(3) == 6
    installer.enable(Feature.POD, 100)
    assert Library.double(3) == 106
    installer.disable(Feature.POD)
    assert Library.double(3) == 6
