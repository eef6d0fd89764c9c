"""Compiling for pods that are not attached, and running the result on one that is."""

import dataclasses
import hashlib
import json
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental import serialize_executable, topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod.compat import xla
from pocketpod.compiler import serialization
from tests.support import in_mode, matrix, mesh_on, output_of, shard

pytestmark = pytest.mark.usefixtures("float32_dots")


def described_mesh(name="v5e:2x4", shape=(2, 4), **keywords):
    devices = topologies.get_topology_desc(name, "pocketpod", **keywords).devices
    return Mesh(np.reshape(devices[::-1][: np.prod(shape)], shape), ("x", "y"))


def abstract(mesh, shape, *spec, dtype=np.float32, kind=None):
    sharding = NamedSharding(mesh, P(*spec), memory_kind=kind)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def layer(x, w):
    return jnp.tanh(x @ w), (x * x).sum(0)


def compile_layer(mesh, function=layer):
    arguments = abstract(mesh, (64, 32), "x", "y"), abstract(mesh, (32, 16), "y")
    return jax.jit(function).lower(*arguments).compile()


def test_shardings_and_costs_are_those_of_a_real_compile():
    ours, theirs = compile_layer(described_mesh()), compile_layer(mesh_on("cpu"))

    def specs(compiled):
        return [
            s.spec for s in jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
        ]

    assert specs(ours) == specs(theirs)
    assert ours.cost_analysis()["flops"] == theirs.cost_analysis()["flops"]
    assert ours.as_text().startswith("HloModule jit_layer,")


def test_the_text_is_one_devices_program_in_its_true_dtype():
    mesh = described_mesh("v5p:8x8x16", (64, 16))
    threads = psutil.Process().num_threads()
    x = abstract(mesh, (128, 4096), "x", "y", dtype=jnp.bfloat16)
    w = abstract(mesh, (4096, 8), "y", dtype=jnp.bfloat16)
    text = jax.jit(jnp.matmul).lower(x, w).compile().as_text()
    (all_reduce,) = (line for line in text.splitlines() if " all-reduce(" in line)
    assert "bf16[2,8]" in all_reduce
    assert psutil.Process().num_threads() < threads + 50


@pytest.mark.parametrize("first", [0, 8], ids=["with the first host", "without it"])
def test_memory_kinds_and_donation_show_in_the_memory_analysis(first):
    devices = topologies.get_topology_desc("v5e:4x4").devices[first : first + 8]
    mesh = Mesh(np.reshape(devices, (2, 4)), ("x", "y"))
    assert {device.process_index for device in devices} == {first // 4, first // 4 + 1}
    on_device = abstract(mesh, (64, 128), "x")
    on_host = abstract(mesh, (64, 16), "x", kind="pinned_host")
    compiled = (
        jax.jit(
            lambda x, y: (x + 1, y),
            donate_argnums=0,
            out_shardings=(on_device.sharding, on_host.sharding),
        )
        .lower(on_device, on_host)
        .compile()
    )
    assert [s.memory_kind for s in compiled.output_shardings] == ["device", "pinned_host"]
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == memory.alias_size_in_bytes == 32 * 128 * 4
    assert memory.host_argument_size_in_bytes == memory.host_output_size_in_bytes == 32 * 16 * 4


def test_it_works_when_another_platform_is_selected():
    code = """
        import jax, numpy as np
        from jax.experimental import topologies
        print(jax.numpy.ones(2).sum())
        described = topologies.get_topology_desc("v5p-32", "pocketpod")
        sharding = jax.NamedSharding(topologies.make_mesh(described, (16,), ("x",)), jax.P("x"))
        x = jax.ShapeDtypeStruct((32, 4), np.float32, sharding=sharding)
        print(jax.jit(lambda x: x.T).lower(x).compile().output_shardings.shard_shape((4, 32)))
        print(described.devices[0].platform, jax.default_backend(), jax.numpy.ones(2).device)
    """
    for platforms in ("cpu", None):
        lines = output_of(code, JAX_PLATFORMS=platforms).splitlines()
        assert lines[:2] == ["2.0", "(4, 2)"]
        assert lines[2].lower().replace("tfrt_", "").startswith("tpu cpu cpu")


@pytest.mark.parametrize("shape", [(2, 4), (2, 2), (1, 1)])
def test_a_saved_executable_runs_on_the_attached_pod(shape):
    compiled = compile_layer(described_mesh(shape=shape))
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    # The second time, it is saved with machine code.
    reloaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(loaded))
    x, w = matrix(64, 32), matrix(32, 16)
    for program in (loaded, reloaded):
        activations, squares = program(x, w)
        assert {d.id for d in activations.devices()} == set(range(8 - np.prod(shape), 8))
        np.testing.assert_allclose(activations, np.tanh(x @ w), atol=1e-5)
        np.testing.assert_allclose(squares, (x * x).sum(0), rtol=1e-5)


def test_a_saved_executable_runs_in_a_process_that_has_lowered_nothing(tmp_path):
    mesh = described_mesh("v5e:2x2", (2, 4), num_slices=2)
    compiled = jax.jit(jnp.linalg.det).lower(abstract(mesh, (8, 8), "x")).compile()
    (tmp_path / "det").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    code = """
        import pathlib, pickle, sys, numpy as np
        from jax.experimental.serialize_executable import deserialize_and_load
        det = deserialize_and_load(*pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()))
        print(round(float(det(2 * np.eye(8, dtype=np.float32)))))
    """
    pod = {"POCKETPOD_TOPOLOGY": "v5e-4", "POCKETPOD_SLICES": "2"}
    assert output_of(code, tmp_path / "det", **pod) == "256"


def refused(serialized, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        serialize_executable.deserialize_and_load(*serialized)


@pytest.mark.parametrize(
    ("name", "slices"), [("v6e:2x4", 1), ("v5e:4x4", 1), ("v5e:2x4", 2), ("v5e:4x2", 1)]
)
def test_another_topology_is_refused(name, slices):
    compiled = compile_layer(described_mesh(name, num_slices=slices))
    refused(serialize_executable.serialize(compiled), f"{name}, and the attached one is v5e:2x4")


def test_another_jaxlib_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(xla, "JAXLIB_VERSION", "0.9.0")
        serialized = serialize_executable.serialize(compile_layer(described_mesh()))
    refused(serialized, r"compiled with jaxlib 0\.9\.0")


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "VERSION", 3)
        serialized = serialize_executable.serialize(compile_layer(described_mesh()))
    refused(serialized, "format version 3")


def test_damaged_bytes_are_refused():
    payload, *trees = serialize_executable.serialize(compile_layer(described_mesh()))
    start = payload.index(b"pocketpod-executable")
    for offset in (0, 22, 40, 300, 1000):
        damaged = bytearray(payload)
        damaged[start + offset] ^= 1
        refused((bytes(damaged), *trees), "damaged")


def test_machine_code_for_another_processor_is_compiled_afresh(monkeypatch):
    compiled = serialization.Compiled("fold", b"machine code", b"view")
    stored = serialization.Stored(b"code", b"options", [0], compiled)
    serialized = serialization.dump(stored, "v5e:1x1")
    assert serialization.load(serialized, "v5e:1x1") == stored
    monkeypatch.setattr(serialization, "_cpu", lambda: "another")
    assert serialization.load(serialized, "v5e:1x1").compiled.machine_code == b""


@pytest.mark.parametrize("mode", ["spmd", "fold"])
@pytest.mark.parametrize("writer", [{}, {"pocketpod": "0.0.1"}], ids=["unnamed", "named"])
def test_machine_code_of_another_pocketpod_is_compiled_afresh(monkeypatch, writer, mode):
    """That pocketpod has miscompiled the program: its code subtracts where the StableHLO adds."""
    x, dump, written = shard(matrix(), mesh_on(), "x"), serialization.dump, []

    def saved(function):
        return serialize_executable.serialize(jax.jit(function).lower(x).compile())

    def miscompiled(stored, pod):
        written.append(stored)
        return dump(dataclasses.replace(stored, compiled=written[0].compiled), pod)

    def as_the_other(facts):
        return json.dumps({k: v for k, v in facts.items() if k != "pocketpod"} | writer)

    with in_mode(mode):
        with monkeypatch.context() as patch:
            patch.setattr(serialization, "dump", miscompiled)
            saved(lambda x: x - 1)
            ours = saved(lambda x: x + 1)
            patch.setattr(serialization, "json", types.SimpleNamespace(dumps=as_the_other))
            theirs = saved(lambda x: x + 1)
        for stored, expected in ((ours, matrix() - 1), (theirs, matrix() + 1)):
            loaded = serialize_executable.deserialize_and_load(*stored)
            np.testing.assert_array_equal(loaded(x), expected)


def test_a_file_of_format_version_two_is_read(monkeypatch):
    monkeypatch.setattr(xla, "JAXLIB_VERSION", "1.2.3")
    header = (
        b'{"pod":"v4:2x2x1","jaxlib":"1.2.3","cpu":"","devices":[1,0],"executor":"spmd",'
        b'"sections":[2,1,1,0]}'
    )
    body = b"pocketpod-executable\n\2\0\0\0" + bytes([len(header), 0, 0, 0]) + header + b"abcd"
    loaded = serialization.load(body + hashlib.sha256(body).digest(), "v4:2x2x1")
    assert loaded == serialization.Stored(b"ab", b"c", [1, 0], serialization.Compiled())


def test_a_program_with_callbacks_compiles_but_cannot_be_saved():
    def printing(x, w):
        jax.debug.print("{}", x.sum())
        return x @ w

    for mesh in (described_mesh(), mesh_on()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="calls Python functions"):
            serialize_executable.serialize(compile_layer(mesh, printing))


def test_a_compile_only_program_cannot_be_called():
    compiled = compile_layer(described_mesh())
    with pytest.raises(jax.errors.JaxRuntimeError, match="compile-only devices, which run nothing"):
        compiled(shard(matrix(64, 32), mesh_on(), "x", "y"), shard(matrix(32, 16), mesh_on(), "y"))


def under(context, function):
    with context:
        return function()


ONES = np.ones(8, np.float32)
WAYS_TO_RUN = {
    "put": lambda s, _: jax.device_put(ONES, s),
    "put committed": lambda s, _: jax.device_put(jax.device_put(ONES, jax.devices()[0]), s),
    "put key": lambda _, d: jax.device_put(jax.random.key(0), d),
    "copy from cpu": lambda _, d: jax.device_put(ONES, jax.devices("cpu")[0]).to_device(d),
    "create": lambda s, _: jax.numpy.ones(8, device=s),
    "jit": lambda s, _: jax.jit(lambda x: x + 1, out_shardings=s)(ONES),
    "op under mesh": lambda s, _: under(jax.set_mesh(s.mesh), lambda: jax.numpy.sin(ONES)),
    "default device": lambda _, d: under(jax.default_device(d), lambda: jax.device_put(ONES)),
    "callback": lambda s, _: jax.make_array_from_callback((8,), s, lambda index: ONES[index]),
    "local data": lambda s, _: jax.make_array_from_process_local_data(s, ONES),
    "shards": lambda s, _: jax.make_array_from_single_device_arrays((8,), s, []),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_every_way_to_run_on_compile_only_devices_says_what_they_are(way):
    mesh = described_mesh()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"run nothing .* get_topology_desc makes"):
        WAYS_TO_RUN[way](jax.NamedSharding(mesh, jax.P("x")), mesh.devices.flat[0])
