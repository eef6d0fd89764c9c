"""Pallas kernels with DMA and semaphores between devices."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh

import pocketpod
from benchmarks.kernels import ring_all_gather
from tests import jobs, support
from tests.kernels import DMA, REGULAR, TILE, fault_of, like, line_with
from tests.support import each_device, matrix, mesh_on

ROWS = 8


def shift(x, axis="y", by=1, start=0, **options):
    """Sends `x` so many devices along `axis`, once those are ready for it."""

    def send(start_ref, x_ref, out_ref, sent, received):
        def at(offset):
            return {axis: (lax.axis_index(axis) + offset) % lax.axis_size(axis)}

        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=at(-by))
        pl.semaphore_wait(barrier)
        rows = x_ref.at[pl.ds(start_ref[0], x.shape[0])]
        pltpu.async_remote_copy(rows, out_ref, sent, received, at(by)).wait()

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        send,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), in_hbm],
        out_specs=in_hbm,
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        compiler_params=pltpu.CompilerParams(collective_id=0),
        **options,
    )(jax.numpy.int32(start)[None], x)


def rolled(x, axis=1, by=1):
    return np.roll(x.reshape(2, 4, -1), by, axis).reshape(x.shape)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("spmd", {}), ("fold", {}), ("dry", {}), ("auto", {"interpret": pltpu.InterpretParams()})],
)
def test_a_kernel_sends_to_its_neighbour(mode, options):
    x = matrix(8 * ROWS, 128)
    with support.in_mode(mode):
        result = each_device(lambda x: shift(x, **options), mesh_on())(x)
    np.testing.assert_array_equal(result, rolled(x))


def test_kernels_that_do_not_depend_on_each_other_keep_their_own_data():
    def several(x):
        return [shift(x), shift(2 * x), shift(x, "x"), shift(x, by=3)]

    x, mapped = matrix(8 * 256, 128), each_device(several, mesh_on())
    expected = [rolled(x), rolled(2 * x), rolled(x, axis=0), rolled(x, by=3)]
    for results in [mapped(x) for _ in range(3)]:
        np.testing.assert_array_equal(results, expected)


def test_a_kernel_runs_under_scan_checkpoint_and_a_custom_gradient():
    send = jax.custom_vjp(lambda x: shift(x))
    send.defvjp(lambda x: (shift(x), None), lambda _, gradient: (shift(gradient, by=-1),))

    def gradient(move, platform):
        layer = jax.checkpoint(lambda x, _: (jax.numpy.sin(move(x)) + x, None))
        layers = each_device(lambda x: lax.scan(layer, x, length=2)[0], mesh_on(platform))
        return jax.jit(jax.grad(lambda x: (layers(x) ** 2).sum()))(matrix(8 * ROWS, 128))

    ring = [(i, (i + 1) % 4) for i in range(4)]
    expected = gradient(lambda x: lax.ppermute(x, "y", ring), "cpu")
    np.testing.assert_allclose(gradient(send, "pocketpod"), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_a_kernel_that_fails_on_one_device_says_where_and_leaves_the_next_one_working(mode):
    x = matrix(8 * ROWS, 128)
    with support.in_mode(mode):
        beyond = each_device(lambda x: shift(x, start=8 * (lax.axis_index("y") == 2)), mesh_on())
        assert "on device (y=2) is out of bounds" in fault_of(beyond, x)
        np.testing.assert_array_equal(each_device(shift, mesh_on())(x), rolled(x))


def test_a_ring_all_gather_runs_on_more_devices_than_spmd_has():
    x = matrix(288 * ROWS, 128)
    with support.attached("v5p:4x4x20") as devices:
        gathered = ring_all_gather(devices[:288])(x)
        for shard in gathered.addressable_shards[::41]:
            np.testing.assert_array_equal(shard.data.reshape(x.shape), x)


def test_only_jaxs_own_tpu_interpreter_cannot_be_folded():
    x = matrix(8 * ROWS, 128)
    asking = each_device(lambda x: shift(x, interpret=pltpu.InterpretParams()), mesh_on())
    with support.in_mode("fold"), pytest.raises(Exception, match=f"call 'send' at {__file__}"):
        asking(x)
    with support.in_mode("dry", dry_reads="error"), pytest.raises(Exception, match="PRECONDITION"):
        np.asarray(asking(x))


def on_a_ring(body, devices=4):
    """The body gets its device's index, an input, an output, scratch and three semaphores."""

    def kernel(x, out, inbox, sent, received, ready):
        body(lax.axis_index("ring"), x, out, inbox, sent, received, ready)

    def call(x):
        return pl.pallas_call(kernel, like(x), scratch_shapes=[TILE, DMA, DMA, REGULAR])(x)

    return each_device(call, Mesh(jax.devices()[:devices], "ring"))


def test_a_deadlock_says_who_waits_for_what():
    def body(own, x, out, inbox, sent, received, ready):
        @pl.when(own == 1)
        def _():
            pl.semaphore_wait(ready, 2)  # One.
            pltpu.async_remote_copy(x, inbox, sent, received, {"ring": 2}).wait_send()

        @pl.when(own == 2)
        def _():
            pl.semaphore_signal(ready, device_id={"ring": 1})
            pltpu.make_async_remote_copy(x, inbox, sent, received, {"ring": 2}).wait_recv()  # Two.
            pl.semaphore_signal(ready, device_id={"ring": 1})

    head, *lines = fault_of(on_a_ring(body), matrix(4 * ROWS, 128)).splitlines()
    assert "deadlock" in head
    assert lines == [
        f"  It waits at {line_with('# One.', body)} on device (ring=1) for the semaphore ready to "
        "reach 2, which is at 1.",
        f"  It waits at {line_with('# Two.', body)} on device (ring=2) for the semaphore received "
        "to reach 4096, which is at 0.",
        "  It has ended on device (ring=0) and on 1 more.",
    ]


@pytest.mark.parametrize(("sender", "receiver"), [(0, 1), (1, 0)])
def test_a_read_before_the_wait_is_caught_whichever_device_is_ahead(sender, receiver):
    def body(own, x, out, inbox, sent, received, ready):
        dma = pltpu.make_async_remote_copy(x, inbox, sent, received, {"ring": receiver})

        @pl.when(own == sender)
        def _():
            dma.start()
            dma.wait_send()

        @pl.when(own == receiver)
        def _():
            out[...] = inbox[...]  # Here.
            dma.wait_recv()

    message = fault_of(on_a_ring(body, 2), matrix(2 * ROWS, 128))
    place = f"{line_with('# Here.', body)} on device (ring={receiver})"
    assert f"It reads inbox at {place} before the wait for the DMA from x to inbox" in message


def test_a_reply_may_overwrite_what_it_replies_to():
    def body(own, x, out, inbox, sent, received, ready):
        there = pltpu.make_async_remote_copy(out, inbox, sent, received, {"ring": 1})
        back = pltpu.make_async_remote_copy(inbox, out, sent, received, {"ring": 0})
        out[...] = x[...]

        @pl.when(own == 0)
        def _():
            there.start()
            back.wait_recv()
            there.wait_send()

        @pl.when(own == 1)
        def _():
            there.wait_recv()
            inbox[...] += x[...]
            back.start()
            back.wait_send()

    x = matrix(2 * ROWS, 128)
    np.testing.assert_array_equal(on_a_ring(body, 2)(x), np.vstack([x[:8] + x[8:], x[8:]]))


def test_a_source_is_not_free_when_only_the_own_inbox_has_been_awaited():
    def body(own, x, out, inbox, sent, received, ready):
        dma = pltpu.async_remote_copy(out, inbox, sent, received, {"ring": (own + 1) % 4})
        dma.wait_recv()
        out[...] = inbox[...]
        dma.wait_send()

    assert "It overwrites out" in fault_of(on_a_ring(body), matrix(4 * ROWS, 128))


def test_a_dma_that_its_receiver_never_awaits_and_a_device_that_does_not_exist():
    def unawaited(own, x, out, inbox, sent, received, ready):
        pltpu.async_remote_copy(x, inbox, sent, received, {"ring": (own + 1) % 4}).wait_send()

    def without_wraparound(own, x, out, inbox, sent, received, ready):
        pl.semaphore_signal(ready, device_id={"ring": own - 1})

    x = matrix(4 * ROWS, 128)
    assert "never awaited. The semaphore received on device" in fault_of(on_a_ring(unawaited), x)
    assert "addresses device -1" in fault_of(on_a_ring(without_wraparound), x)


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_values_outlive_waits_in_loops_and_branches_and_each_device_prints_once(mode, capfd):
    def body(own, x, out, inbox, sent, received, ready):
        def pass_on(step, state):
            total, weight = state

            def send():
                out[...] = total
                pl.semaphore_wait(ready)
                pltpu.async_remote_copy(out, inbox, sent, received, {"ring": (own + 1) % 4}).wait()
                return inbox[...] + weight * x[...]

            pl.when(step != 1)(
                lambda: pl.semaphore_signal(ready, device_id={"ring": (own + 3) % 4})
            )
            return lax.cond(step != 1, send, lambda: -total), weight * 2

        scale = own.astype(np.float32)
        out[...] = lax.fori_loop(0, 4, pass_on, (x[...], np.float32(1)))[0] * scale
        pl.debug_print("device {}", own)

    x = np.float32(np.random.default_rng(0).integers(0, 9, (4, ROWS, 128)))
    expected = x
    for step in range(4):
        expected = -expected if step == 1 else np.roll(expected, 1, 0) + 2**step * x
    with support.in_mode(mode):
        result = np.asarray(on_a_ring(body)(x.reshape(-1, 128)))
    np.testing.assert_array_equal(result.reshape(x.shape), expected * np.arange(4)[:, None, None])
    assert sorted(capfd.readouterr().out.splitlines()) == [f"device {i}" for i in range(4)]


def test_all_devices_along_the_axes_that_a_kernel_sends_along_must_reach_it():
    def only_on_first(axis):
        body = lambda x: lax.cond(lax.axis_index(axis) == 0, shift, lambda x: x, x)  # noqa: E731
        return np.asarray(each_device(body, mesh_on())(x))

    x = matrix(8 * ROWS, 128)
    np.testing.assert_array_equal(only_on_first("x"), np.vstack([rolled(x)[:32], x[32:]]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Only some devices"):
        only_on_first("y")


def test_a_device_may_be_named_by_all_of_its_coordinates():
    def transpose(x_ref, out_ref, sent, received):
        there = lax.axis_index("y"), lax.axis_index("x")
        pltpu.async_remote_copy(x_ref, out_ref, sent, received, there).wait()

    def body(x):
        return pl.pallas_call(transpose, like(x), scratch_shapes=[DMA, DMA])(x)

    x, mesh = matrix(4 * ROWS, 128), Mesh(np.reshape(jax.devices()[3::-1], (2, 2)), ("x", "y"))
    expected = x.reshape(2, 2, -1).swapaxes(0, 1).reshape(x.shape)
    np.testing.assert_array_equal(each_device(body, mesh)(x), expected)


def test_analyze_sees_one_op_and_none_of_the_emulations_exchanges():
    analysis = pocketpod.analyze(each_device(shift, mesh_on()).lower(matrix(8 * ROWS, 128)))
    assert (analysis.collectives, analysis.memory.temp_bytes) == ((), 0)


def test_exit_waits_for_a_kernel_in_flight():
    code = """
        import jax
        from tests.pallas_remote_test import each_device, shift
        def body(x):
            jax.debug.print("{}", shift(x + jax.lax.axis_index("y"))[0, 0])
        mesh = jax.sharding.Mesh(jax.devices()[:2], "y")
        each_device(body, mesh)(jax.numpy.zeros((16, 128), int))
    """
    assert sorted(support.output_of(code).split()) == ["0", "1"]


def test_across_hosts_it_runs_and_its_faults_reach_every_host(tmp_path):
    code = """
        from jax.experimental import multihost_utils
        from tests.pallas_remote_test import each_device, shift
        mesh, x = jax.sharding.Mesh(jax.devices(), "y"), np.arange(64 * 128.0).reshape(64, 128)
        sent = multihost_utils.process_allgather(each_device(shift, mesh)(x), tiled=True)
        print(np.array_equal(sent, np.roll(x, 8, 0)))
        try:
            each_device(lambda x: shift(x, start=8), mesh)(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print("out of bounds" in str(error))
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert result.returncode == 0, result.stderr
    assert [jobs.lines_of(host, result.stdout) for host in range(2)] == [["True", "True"]] * 2
