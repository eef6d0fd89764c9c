"""What several test files share."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np
import psutil
from jax.experimental.compute_on import compute_on
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from pocketpod import plugin, topology
from pocketpod.compat import xla
from pocketpod.compiler.options import Options
from pocketpod.compiler.program import Program

ROOT = Path(__file__).absolute().parents[1]
TIMEOUT_SECONDS = 240


def mesh_on(platform="pocketpod", axis_type=AxisType.Auto):
    """Returns a 2x4 mesh whose devices are not in the client's order."""
    devices = np.array(jax.devices(platform))[[0, 1, 2, 3, 7, 6, 5, 4]]
    return Mesh(devices.reshape(2, 4), ("x", "y"), axis_types=(axis_type,) * 2)


def shard(values, mesh, *spec):
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def each_device(function, mesh):
    """Every device gets its own rows of each argument, and gives rows of each result."""
    rows = P(mesh.axis_names)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return jax.jit(mapped)


def on_host(function):
    """The older JAX has a context manager, and the newer a transformation."""
    try:
        return compute_on("device_host")(function)
    except TypeError:
        space = jax.memory.Space.Device
        return compute_on(function, compute_type="device_host", out_memory_spaces=space)


def matrix(rows=8, columns=8):
    return np.random.default_rng(rows).standard_normal((rows, columns), np.float32)


def assert_same_as_cpu(program, axis_type=AxisType.Auto):
    """Runs `program(mesh)` on both backends. The code is the same, so the bits must be."""
    results = {}
    for platform in ("pocketpod", "cpu"):
        with jax.default_device(jax.devices(platform)[0]):
            results[platform] = jax.tree.leaves(program(mesh_on(platform, axis_type)))
    assert results["cpu"]
    for ours, theirs in zip(results["pocketpod"], results["cpu"], strict=True):
        assert {device.client.platform for device in ours.devices()} == {"pocketpod"}
        assert {device.client.platform for device in theirs.devices()} == {"cpu"}
        assert [s.index for s in ours.addressable_shards] == [
            s.index for s in theirs.addressable_shards
        ]
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@contextlib.contextmanager
def in_mode(mode, **others):
    """Compiles in that mode within the block. Arrays stay usable, unlike with `attached`."""
    jax.devices()
    activation = plugin.active()
    before = activation.settings
    activation.use(dataclasses.replace(before, mode=mode, **others))
    jax.clear_caches()
    try:
        yield
    finally:
        activation.use(before)
        jax.clear_caches()


@contextlib.contextmanager
def attached(name, slices=1, **settings):
    jax.extend.backend.clear_backends()
    pocketpod.configure(name, slices=slices, **settings)
    try:
        yield jax.devices()
    finally:
        jax.extend.backend.clear_backends()
        plugin.active().configure({})
        pocketpod.configure("v5e-8")


def program_of(module, partitions=1):
    """Wraps a module as the program that a pass takes."""
    options = xla.CompileOptions()
    options.num_replicas, options.num_partitions = 1, partitions
    parsed = Options(options.SerializeAsString(), 1, partitions, b"")
    return Program(module, parsed, topology.describe("v5e-8"))


def layout_of(x):
    """Returns where each shard lies, or for an unreduced array its spec, as JAX has no more."""
    is_unreduced = isinstance(x.sharding, NamedSharding) and x.sharding.spec.unreduced
    return x.sharding.spec if is_unreduced else [piece.index for piece in x.addressable_shards]


def assert_same_shards(ours, theirs, tolerance=1e-5):
    """Compares device by device, so that replicas count. Floats may differ in rounding."""
    ours, theirs = jax.tree.leaves(ours), jax.tree.leaves(theirs)
    assert theirs
    for our, their in zip(ours, theirs, strict=True):
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        assert layout_of(our) == layout_of(their)
        for a, b in zip(our.addressable_shards, their.addressable_shards, strict=True):
            assert a.device.id == b.device.id
            a, b = np.asarray(a.data), np.asarray(b.data)
            if jax.dtypes.issubdtype(a.dtype, np.inexact):
                a, b = a.astype(np.complex128), b.astype(np.complex128)
                np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(a, b, strict=True)


def assert_folds_like_cpu(program, axis_type=AxisType.Auto, tolerance=1e-5):
    """Runs `program(mesh)` on both backends, in a test that is in the mode fold."""
    ours, theirs = (program(mesh_on(platform, axis_type)) for platform in ("pocketpod", "cpu"))
    assert {d.client.platform for x in jax.tree.leaves(ours) for d in x.devices()} == {"pocketpod"}
    assert_same_shards(ours, theirs, tolerance)


def structs_like(tree, sharding_of=lambda _: None):
    def struct(x):
        is_numpy = isinstance(x, np.ndarray)
        aval = jax.typeof(x.astype(x.dtype.newbyteorder("=")) if is_numpy else x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding_of(x))

    return jax.tree.map(struct, tree)


def start_server(*arguments, **options):
    return pocketpod.transfer.start_transfer_server(jax.devices()[0].client, *arguments, **options)


def free_port():
    """Returns a port that Linux will give to no other socket for a minute, unless it is named.

    A closed connection keeps the port in TIME_WAIT, where a server with SO_REUSEADDR can bind it.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as placeholder,
        socket.create_connection(placeholder.getsockname()),
    ):
        placeholder.accept()[0].close()  # The end that closes first is the one in TIME_WAIT.
        return placeholder.getsockname()[1]


def resident_bytes():
    return psutil.Process().memory_info().rss


def state_of(process):
    """Returns the letter that `ps` shows for a process, or an empty string if it is gone."""
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return ""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start(*arguments, cwd=None, command=(sys.executable,), **variables):
    """Starts Python. A variable that is None is left out, and JAX_PLATFORMS is ours by default."""
    environment = {**os.environ, "JAX_PLATFORMS": "pocketpod", **variables}
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env={name: value for name, value in environment.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    with process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(*arguments, **options):
    return finish(start(*arguments, **options))


def output_of(code, *arguments, **variables):
    """Returns what a new process prints. It must succeed and keep quiet on stderr."""
    result = python("-c", textwrap.dedent(code), *arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def failure_of(code, *arguments, **variables):
    """Returns the last line of the traceback that a new process ends with."""
    result = python("-c", textwrap.dedent(code), *arguments, **variables)
    assert result.returncode == 1, result.stderr
    return [line for line in result.stderr.splitlines() if "Error: " in line][-1]
