"""A dry run loads a real checkpoint with all of its checks, and reads only the small arrays."""

import asyncio
import contextlib
import gc
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
import safetensors.flax
import safetensors.numpy
from jax.experimental import multihost_utils
from jax.experimental.array_serialization import serialization
from jax.experimental.layout import Format, Layout
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

from pocketpod.compat import dry
from tests import support
from tests.support import matrix, mesh_on

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sharding info not provided"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    # The reads that Orbax abandons complain if they are collected before `abandoned_reads` ends.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]

LARGE, MEDIUM = matrix(2048, 1024), matrix(256, 512)
FORMATS = {
    "ocdbt": {},
    "files": {"use_ocdbt": False},
    "zarr3": {"use_zarr3": True},
}


def dry_pod(**settings):
    return support.attached("v5e-8", mode="dry", dry_limit="1MiB", **settings)


def on(*spec, platform="pocketpod"):
    return jax.NamedSharding(mesh_on(platform), P(*spec))


def is_left_out(x):
    """Returns whether a read of one shard is refused, as it is for a large uncomputed array."""
    try:
        np.asarray(x.addressable_data(0))
    except jax.errors.JaxRuntimeError as error:
        return "was not computed" in str(error)
    return False


def state():
    return {
        "large": jax.device_put(LARGE, on("x", "y")),
        "medium": jax.device_put(MEDIUM, on("y")),
        "step": jax.device_put(np.int32(7), on()),
        "key": jax.device_put(jax.random.key(3), on()),
    }


def target(**changes):
    return {
        "large": jax.ShapeDtypeStruct(LARGE.shape, LARGE.dtype, sharding=on("x", "y")),
        "medium": jax.ShapeDtypeStruct(MEDIUM.shape, MEDIUM.dtype, sharding=on("y")),
        "step": jax.ShapeDtypeStruct((), np.int32, sharding=on()),
        "key": jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=on()),
    } | changes


def large(shape=LARGE.shape, dtype=LARGE.dtype, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or on("y"))


def save(path, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)


def restore(path, tree=None, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, tree, **options)


def bytes_read_by(function):
    def so_far():
        return psutil.Process().io_counters().read_chars

    function()  # The first call also reads the modules that it imports.
    before = so_far()
    return function(), so_far() - before


@pytest.fixture
def abandoned_reads():
    """Closes the reads that Orbax leaves pending when a restore fails.

    TensorStore may hold them for any length of time. Left to the garbage collector, they would
    raise in whichever test runs then, or after the last.
    """
    yield
    for task in [each for each in gc.get_objects() if issubclass(type(each), asyncio.Task)]:
        if not task.done() and task.get_loop().is_closed():
            with contextlib.suppress(Exception):  # Orbax turns GeneratorExit into an error.
                task.get_coro().close()
    gc.collect()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with support.attached("v5e-8"):
        for name, options in FORMATS.items():
            save(folder / name, state(), **options)
        with ocp.CheckpointManager(folder / "steps") as manager:
            manager.save(0, args=ocp.args.StandardSave(state()))
        v1.save(folder / "v1", state())
    return folder


def with_pytree_checkpointer(folder):
    arguments = ocp.checkpoint_utils.construct_restore_args(target())
    return ocp.PyTreeCheckpointer().restore(folder / "ocdbt", target(), restore_args=arguments)


def with_manager(folder):
    with ocp.CheckpointManager(folder / "steps") as manager:
        return manager.restore(0, args=ocp.args.StandardRestore(target()))


RESTORES = {
    **{name: lambda folder, name=name: restore(folder / name, target()) for name in FORMATS},
    "no target": lambda folder: restore(folder / "ocdbt"),
    "PyTreeCheckpointer": with_pytree_checkpointer,
    "CheckpointManager": with_manager,
    "v1": lambda folder: v1.load(folder / "v1", target()),
    "v1 without a target": lambda folder: v1.load(folder / "v1"),
}


@pytest.mark.parametrize("way", RESTORES)
def test_small_arrays_are_read_and_large_ones_only_take_hbm(saved, way):
    with dry_pod() as devices:
        restored, count = bytes_read_by(lambda: RESTORES[way](saved))
        assert count < LARGE.nbytes / 4
        assert is_left_out(restored["large"])
        assert devices[5].memory_stats()["bytes_in_use"] >= LARGE.nbytes / 8
        for name, x in target().items():
            assert (restored[name].shape, restored[name].dtype) == (x.shape, x.dtype)
            assert restored[name].sharding.is_equivalent_to(x.sharding, x.ndim)
        np.testing.assert_array_equal(restored["medium"], MEDIUM)
        assert restored["step"] == 7
        assert restored["key"] == jax.random.key(3)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda: large(dtype=jnp.bfloat16),
        lambda: large(dtype=jnp.int4),
        lambda: large(dtype=np.float64, sharding=on(("x", "y"))),
        lambda: large(shape=(4096, 1000)),
        lambda: large(sharding=on("x").with_memory_kind("pinned_host")),
        lambda: large(sharding=Format(Layout((1, 0)), on(("x", "y")))),
    ],
)
def test_a_large_array_comes_back_in_the_form_that_a_real_run_gives(saved, wanted):
    def restored():
        x = restore(saved / "ocdbt", target(large=wanted()), strict=False)["large"]
        return x, (x.shape, x.dtype, str(x.format))

    with support.attached("v5e-8"):
        _, real = restored()
    with dry_pod():
        x, form = restored()
        assert form == real
        assert is_left_out(x)


def test_an_array_for_the_cpu_backend_is_read(saved):
    with dry_pod():
        x = restore(saved / "ocdbt", target(large=large(sharding=on("x", platform="cpu"))))
        np.testing.assert_array_equal(x["large"], LARGE)


def without_a_chunk(folder):
    (folder / "large" / "1.2").unlink()
    return target(large=large(sharding=on()))


def without_the_array(folder):
    shutil.rmtree(folder / "large")
    return target()


MISTAKES = {
    "shape": lambda _: target(large=large(shape=(2048, 512))),
    "rank": lambda _: target(large=large(shape=(2048, 512, 2))),
    "tree": lambda _: target(other=large()),
    "sharding": lambda _: target(
        large=jax.ShapeDtypeStruct(LARGE.shape, np.float32, sharding=thirds())
    ),
    "chunk": without_a_chunk,
    "array": without_the_array,
}


def thirds():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], "x"), P("x"))


@pytest.mark.usefixtures("abandoned_reads")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gives_the_error_of_a_real_run(saved, tmp_path, mistake):
    def failure():
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        folder = shutil.copytree(saved / "files", tmp_path / "copy")
        with pytest.raises(Exception) as caught:  # noqa: PT011
            restore(folder, MISTAKES[mistake](folder))
        return caught.type, str(caught.value)[:60], str(caught.value.__cause__)[:30]

    with support.attached("v5e-8"):
        real = failure()
    with dry_pod(dry_overwrite=True):
        assert failure() == real


@pytest.mark.usefixtures("abandoned_reads")
def test_a_checkpoint_that_does_not_fit_fails(saved):
    with dry_pod(hbm="4MiB"):
        restore(saved / "ocdbt", target())
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
            restore(saved / "ocdbt", target(large=large(sharding=on())))


def test_many_arrays_within_the_limit_are_left_out_and_the_smaller_ones_are_read(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(dry, "_MIN_LOAD_BYTES", 0)
    tree = {"many": [MEDIUM] * 12, "few": [MEDIUM[:128]] * 2, "tiny": [MEDIUM[:8]] * 3}
    with support.attached("v5e-8"):
        save(tmp_path / "0", jax.device_put(tree, on("x")))
    with dry_pod():
        restored = restore(tmp_path / "0")
        assert all(map(is_left_out, restored.pop("many")))
        for name, arrays in restored.items():
            np.testing.assert_array_equal(arrays, tree[name])


def test_the_limit_for_a_checkpoint_keeps_to_the_budget_and_spares_the_smallest_arrays():
    mib = 2**20
    assert dry.load_limit([64 * mib] * 4 + [65 * mib] * 100, 64 * mib) == 64 * mib
    assert 8 * mib <= dry.load_limit([8 * mib] * 8 + [50 * mib] * 4, 64 * mib) < 50 * mib
    assert dry.load_limit([2**16] * 10**4, 64 * mib) == 2**16


def test_one_replica_reads_and_broadcasts(saved):
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (jax.Array, handlers.SingleReplicaArrayHandler())
    )
    with dry_pod():
        wanted = {
            name: handlers.SingleReplicaArrayRestoreArgs(
                sharding=on("y"), global_shape=x.shape, dtype=x.dtype
            )
            for name, x in (("large", LARGE), ("medium", MEDIUM))
        }
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        arguments = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
        restored = ocp.Checkpointer(handler).restore(saved / "ocdbt", args=arguments)
        assert is_left_out(restored["large"])
        np.testing.assert_array_equal(restored["medium"], MEDIUM)


@pytest.mark.usefixtures("abandoned_reads")
def test_orbax_loads_safetensors_alike(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"large": LARGE, "medium": MEDIUM}, path)
    layout = v1.options.CheckpointLayout.SAFETENSORS
    with dry_pod(), v1.Context(checkpoint_layout=layout):
        wanted = {"large": large(dtype=jnp.bfloat16), "medium": target()["medium"]}
        loaded, count = bytes_read_by(lambda: v1.load(path, wanted))
        assert count < LARGE.nbytes / 4
        assert is_left_out(loaded["large"])
        assert (loaded["large"].dtype, loaded["large"].sharding) == (jnp.bfloat16, on("y"))
        np.testing.assert_array_equal(loaded["medium"], MEDIUM)
        with pytest.raises(ValueError, match="Shape mismatch"):
            v1.load(path, {"large": large(shape=(4096, 512))})


def test_array_serialization_restores_alike(tmp_path):
    paths = [str(tmp_path / name) for name in ("large", "medium")]
    with support.attached("v5e-8"):
        manager = serialization.GlobalAsyncCheckpointManager()
        manager.serialize_with_paths(jax.device_put([LARGE, MEDIUM], on("x")), paths)
        manager.wait_until_finished()
    with dry_pod():
        (x, y), count = bytes_read_by(lambda: manager.deserialize_with_paths([on("y")] * 2, paths))
        assert count < LARGE.nbytes / 4
        assert is_left_out(x)
        assert (x.shape, x.dtype, x.sharding) == (LARGE.shape, LARGE.dtype, on("y"))
        np.testing.assert_array_equal(y, MEDIUM)


def test_a_version_of_orbax_that_does_not_fit_gets_a_warning():
    code = """
import orbax.checkpoint._src.serialization.serialization as private, pocketpod
del private._read_shard
pocketpod.configure(mode="dry")
"""
    result = support.python("-c", code)
    assert result.returncode == 0
    assert "does not know this version of orbax.checkpoint" in result.stderr


def touched_bytes(path):
    """Returns how much of a file this process's mappings of it have touched."""
    return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))


def called_twice(function):
    return lambda x: [function(x), function(x)][1]


PUTS = {
    "device_put": jax.device_put,
    "to shards": lambda x: jax.device_put(x, on(("x", "y")), may_alias=False),
    "with a layout": lambda x: jax.device_put(x, Format(Layout((1, 0)), on(("x", "y")))),
    "transposed": lambda x: jax.device_put({"w": x.T}, on("x"))["w"],
    "asarray": jnp.asarray,
    "array": lambda x: jnp.array(x),
    "asarray with a dtype": lambda x: jnp.asarray(x, jnp.int8),
    "array on shards": lambda x: jnp.array(x, dtype=jnp.bfloat16, device=on("x", "y")),
    "callback": lambda x: jax.make_array_from_callback(x.shape, on("x", "y"), x.__getitem__),
    "local data": lambda x: jax.make_array_from_process_local_data(on("x", "y"), x),
    "argument": lambda x: called_twice(jax.jit(lambda x: x + 1))(x),
    "sharded argument": lambda x: called_twice(jax.jit(jnp.abs, in_shardings=on("x", "y")))(x),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("put", PUTS)
def test_putting_a_large_mapped_array_touches_none_of_its_pages(tmp_path, put, dtype):
    path = tmp_path / "weights.npy"
    values = np.ones((512, 3072 // np.dtype(dtype).itemsize), dtype)  # These are 1.5 MiB.
    np.save(path, values)
    mapped = np.load(path, mmap_mode="r")
    with support.attached("v5e-8"):
        real = PUTS[put](values)
        form = (jax.typeof(real), str(real.format), real.committed)
    with dry_pod():
        x = PUTS[put](mapped).block_until_ready()
        assert touched_bytes(path) == 0
        assert str((jax.typeof(x), str(x.format), x.committed)) == str(form)
        assert is_left_out(x)
        np.testing.assert_array_equal(PUTS[put](mapped[:64]) > 0, True)
        assert touched_bytes(path) > 0


def test_a_large_array_keeps_its_values_on_its_way_to_the_cpu_backend():
    values = LARGE.astype(np.float64)
    with dry_pod():
        cpu = jax.devices("cpu")[0]
        results = [jax.device_put(values, cpu), jnp.asarray(values, device=on(platform="cpu"))]
        for context in (jax.default_device(cpu), jax.set_mesh(mesh_on("cpu"))):
            with context:
                results += [jnp.array(values), jax.jit(lambda: jnp.asarray(values))()]
                results += [jax.jit(lambda x: x)(values), jax.device_put(values)]
        for x in results:
            assert is_left_out(x) or np.array_equal(x, LARGE)
            assert is_left_out(x) == (next(iter(x.devices())).platform != "cpu")


@pytest.mark.parametrize("values", [np.ma.masked_array(LARGE), LARGE.astype(">f4")])
def test_a_large_array_that_jax_refuses_is_still_refused(values):
    with dry_pod(), pytest.raises((TypeError, ValueError)):
        jax.device_put(values)


def test_hosts_do_not_compare_an_array_that_is_left_out():
    with dry_pod():
        multihost_utils.assert_equal(jnp.asarray(LARGE))
        multihost_utils.assert_equal(dry.left_out((2**50,), np.float32, 2**50))
        with pytest.raises(AssertionError):
            multihost_utils.assert_equal(np.array([np.nan]))


@pytest.fixture
def tensors(tmp_path):
    path = tmp_path / "model.safetensors"
    values = {"large": LARGE.astype(jnp.bfloat16), "medium": MEDIUM, "odd": np.ones(3, np.uint8)}
    safetensors.numpy.save_file(values, path)
    return path, values


def test_safetensors_gives_the_true_values_and_touches_them_only_if_the_script_does(tensors):
    path, values = tensors
    with dry_pod():
        loaded = safetensors.numpy.load_file(path)
        with safetensors.safe_open(path, "np") as file:
            slices = file.get_slice("large")
            x = jax.make_array_from_callback(LARGE.shape, on("x", "y"), slices.__getitem__)
            assert is_left_out(x)
            assert is_left_out(jnp.asarray(loaded["large"]))
            assert touched_bytes(path) < MEDIUM.nbytes + LARGE.nbytes / 16
            np.testing.assert_array_equal(slices[8:16, 1:], values["large"][8:16, 1:])
            np.testing.assert_array_equal(slices[5], values["large"][5])
            with pytest.raises(safetensors.SafetensorError):
                slices[:9999]
            file.get_tensor("large")[:] = 0
            np.testing.assert_array_equal(file.get_tensor("large"), values["large"], strict=True)
        with pytest.raises(safetensors.SafetensorError, match="closed"):
            file.get_tensor("large")
        assert loaded.keys() == values.keys()
        for name, x in loaded.items():
            np.testing.assert_array_equal(x, values[name], strict=True)
        assert touched_bytes(path) >= values["large"].nbytes


def test_safetensors_for_flax_leaves_out_large_tensors_and_too_many_smaller_ones(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(dry, "_MIN_LOAD_BYTES", 0)
    path, many = tmp_path / "model.safetensors", {f"w{i}": MEDIUM for i in range(12)}
    safetensors.numpy.save_file({"large": LARGE, "norm": MEDIUM[:64], **many}, path)
    with dry_pod():
        loaded = safetensors.flax.load_file(path)
        np.testing.assert_array_equal(loaded.pop("norm"), MEDIUM[:64])
        assert [*map(is_left_out, loaded.values())] == [True] * 13
