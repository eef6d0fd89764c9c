"""Kernels that a TPU does not compile, by Mosaic's lowering or for want of VMEM or SMEM."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental import serialize_executable, topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import make_single_device_sharding

import pocketpod
from tests import support
from tests.kernels import IN_HBM, copy, like, line_with, rows
from tests.support import attached, matrix

MIB = 1 << 20
X = matrix(16, 128)


def on(device, x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=make_single_device_sharding(device))


def in_each_entry_point(kernel, x):
    """Yields functions that each bring the kernel to the compiler in another way."""
    yield lambda: jax.jit(kernel)(x)
    yield lambda: pocketpod.analyze(jax.jit(kernel).lower(x))
    device = topologies.get_topology_desc("v5e-4", "pocketpod").devices[0]
    yield lambda: jax.jit(kernel).lower(on(device, x)).compile()
    with support.in_mode("dry"):
        yield lambda: jax.jit(kernel)(x)


def sort(x_ref, out_ref):
    out_ref[...] = jnp.sort(x_ref[...])


def unsigned_dot(x_ref, out_ref):
    ones = jnp.ones((128, 128), np.uint8)
    out_ref[...] = jnp.dot(ones[:16], ones, preferred_element_type=np.int32).astype(np.float32)


def barrier(x_ref, out_ref):
    pl.semaphore_signal(pltpu.get_barrier_semaphore())


ODD = pl.BlockSpec((16, 32), lambda j: (0, j))
REFUSED = {
    "block shape": pl.pallas_call(copy, like(X), grid=(4,), in_specs=[ODD], out_specs=ODD),
    "primitive": pl.pallas_call(sort, like(X)),
    "load from HBM": pl.pallas_call(copy, like(X), in_specs=[IN_HBM]),
    "operand type": pl.pallas_call(unsigned_dot, like(X)),
    "barrier without an id": pl.pallas_call(barrier, like(X)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_mosaics_errors_are_those_of_an_export_for_a_tpu(name):
    with pytest.raises((ValueError, NotImplementedError)) as on_a_tpu:
        jax.export.export(jax.jit(REFUSED[name]), platforms=["tpu"])(X)
    for compile_it in in_each_entry_point(REFUSED[name], X):
        with pytest.raises(on_a_tpu.type) as here:
            compile_it()
        assert str(here.value) == str(on_a_tpu.value)


def test_without_posing_mosaic_has_no_say():
    with support.attached("v5e-8", pose_as_tpu=False):
        np.testing.assert_array_equal(REFUSED["block shape"](X), X)
        np.testing.assert_array_equal(REFUSED["primitive"](X), np.sort(X))
        np.testing.assert_array_equal(with_scratch(200 * MIB)(X), X)


def test_mosaic_is_asked_about_the_chip_that_is_compiled_for():
    seen = []

    def spy(x_ref, out_ref):
        out_ref[...] = jax.random.bits(jax.random.key(0, impl=impl), (16, 128)).astype(np.float32)

    def bits(key, width, shape):  # Mosaic calls this while it lowers.
        seen.append(pltpu.get_tpu_info().generation)
        return jnp.zeros(shape, np.uint32)

    def seed(_):
        return jnp.zeros((2,), np.uint32)

    impl = jax.extend.random.define_prng_impl(
        key_shape=(2,), seed=seed, split=None, random_bits=bits, fold_in=None
    )
    device = topologies.get_topology_desc("v6e-4", "pocketpod").devices[0]
    jax.jit(pl.pallas_call(spy, like(X))).lower(on(device, X))
    assert seen[0] == 6


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (
            lambda x, s: x + (s[0].astype(np.int16) * np.int16(3)).astype(np.float32),
            "i32 arith.muli",
        ),
        (lambda x, s: (x.astype(np.int8) + np.int8(1)).astype(np.float32), "vector<i16>"),
        (lambda x, s: jnp.tile(pltpu.roll(x[:, :64], s[0], 1), 2), "unaligned shape"),
    ],
)
def test_what_jaxs_tests_expect_mosaics_compiler_to_refuse_is_refused(compute, words):
    def kernel(x_ref, s_ref, out_ref):
        out_ref[...] = compute(x_ref[...], s_ref)

    specs = [pl.BlockSpec(), pl.BlockSpec(memory_space=pltpu.SMEM)]
    with pytest.raises(Exception, match=f"'kernel' at {__file__}.*Not implemented.*{words}"):
        pl.pallas_call(kernel, like(X), in_specs=specs)(X, np.int32([1]))


def with_scratch(size, memory=pltpu.VMEM, **options):
    """Returns a kernel that needs `size` bytes of scratch, beside 16 KiB for its arrays."""

    def hoard(x_ref, out_ref, _):
        out_ref[...] = x_ref[...]

    return pl.pallas_call(
        hoard,
        like(X),
        scratch_shapes=[memory((size // 512, 128), np.float32)],
        compiler_params=pltpu.CompilerParams(**options),
    )


def fits(kernel, *arguments, **options):
    try:
        jax.jit(kernel).lower(*(arguments or [X])).compile(options)
    except jax.errors.JaxRuntimeError as error:
        assert "RESOURCE_EXHAUSTED: Ran out of memory in memory space" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("pod", "default", "capacity"),
    [
        ("v4-8", 16, 16),
        ("v5e-4", 16, 128),
        ("v5p-8", 16, 64),
        ("v6e-4", 32, 128),
        ("tpu7x-8", 32, 64),
    ],
)
def test_each_chip_has_its_default_limit_and_its_capacity(pod, default, capacity):
    with attached(pod):
        assert pltpu.get_tpu_info().vmem_capacity_bytes == capacity * MIB
        for limit, options in ((default, {}), (capacity, {"vmem_limit_bytes": 1024 * MIB})):
            assert fits(with_scratch(limit * MIB - 2 * X.nbytes, **options))
            assert not fits(with_scratch(limit * MIB, **options))


def test_too_much_vmem_is_refused_at_every_entry_point_with_a_table():
    def call(x):
        block = rows(lambda i: (i, 0), 8192)
        return pl.pallas_call(
            lambda x_ref, out_ref, total: None,
            jax.ShapeDtypeStruct((16384, 128), np.float32),
            grid=(2,),
            in_specs=[block],
            out_specs=block,
            scratch_shapes=[pltpu.VMEM((1024, 1), jnp.bfloat16)],
            name="wide",
        )(x)

    for compile_it in in_each_entry_point(call, np.zeros((16384, 128), np.float32)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as raised:
            compile_it()
        head, *table, way_out = str(raised.value).splitlines()[:5]
        assert f"'wide' at {line_with('pl.pallas_call', call)} needs at least 16.2 MiB" in head
        assert [" ".join(row.split()) for row in table] == [
            "8.0 MiB f32[8192,128] x_ref input block, 2 buffers",
            "8.0 MiB f32[8192,128] out_ref output block, 2 buffers",
            "256.0 KiB bf16[1024,1] total scratch",
        ]
        assert "vmem_limit_bytes" in way_out


@pytest.mark.parametrize(
    ("grid", "index_map", "options", "expected"),
    [
        ((2,), lambda i: (i, 0), {}, False),
        ((2,), lambda i: (i, 0), {"pipeline_mode": pl.Buffered(1)}, True),
        ((2,), lambda i: (1, 0), {}, True),
        ((2, 1), lambda i, j: (j, 0), {}, True),
    ],
)
def test_a_block_counts_twice_only_if_it_is_pipelined(grid, index_map, options, expected):
    block = rows(index_map, 10 * MIB // 512, **options)
    x = jax.ShapeDtypeStruct((20 * MIB // 512, 128), np.float32)
    kernel = pl.pallas_call(lambda *_: None, like(X), grid=grid, in_specs=[block])
    assert fits(kernel, x) == expected


@pytest.mark.parametrize(("is_nested", "expected"), [(False, True), (True, False)])
def test_scopes_add_up_only_while_they_overlap(is_nested, expected):
    scope = functools.partial(pl.run_scoped, buffer=pltpu.VMEM((10 * MIB // 512, 128), np.float32))

    def kernel(x_ref, out_ref):
        def inner(buffer):
            out_ref[...] += buffer[:16]

        def outer(buffer):
            scope(inner)
            inner(buffer)

        scope(outer if is_nested else inner)
        scope(inner)

    assert fits(pl.pallas_call(kernel, like(X))) == expected


def test_the_flag_raises_the_limit_and_the_kernels_own_wins(monkeypatch):
    flag = "xla_tpu_scoped_vmem_limit_kib"
    assert fits(with_scratch(20 * MIB), **{flag: 32768})
    assert not fits(with_scratch(20 * MIB, vmem_limit_bytes=18 * MIB), **{flag: 32768})
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{flag}=32768")
    with attached("v5e-4"):
        assert fits(with_scratch(20 * MIB))
        assert not fits(with_scratch(20 * MIB), **{flag: 8192})
        monkeypatch.undo()


def test_an_executable_that_needed_the_flag_loads_without_it():
    compiled = (
        jax.jit(with_scratch(20 * MIB)).lower(X).compile({"xla_tpu_scoped_vmem_limit_kib": 32768})
    )
    saved = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    np.testing.assert_array_equal(loaded(X), X)


def test_smem_holds_one_mebibyte():
    assert fits(with_scratch(MIB, pltpu.SMEM))
    with pytest.raises(jax.errors.JaxRuntimeError, match="memory space smem"):
        with_scratch(MIB + 512, pltpu.SMEM)(X)
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(1,))
    table = jax.ShapeDtypeStruct((MIB // 4 + 1,), np.int32)
    assert not fits(pl.pallas_call(lambda *_: None, like(X), grid_spec=spec), table)


@pytest.mark.parametrize(("size", "codes"), [(12 * MIB, []), (13 * MIB, ["vmem-tight"])])
def test_a_kernel_within_a_fifth_of_its_limit_is_a_finding(size, codes):
    found = pocketpod.analyze(jax.jit(with_scratch(size)).lower(X)).findings
    assert [each.code for each in found] == codes
    assert all("'hoard' needs at least 13.0 MiB" in each.message for each in found)
    assert all(each.source.startswith(__file__) for each in found)
