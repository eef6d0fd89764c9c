"""`lax.ragged_all_to_all`, against loops over NumPy arrays."""

import functools
import inspect

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pocketpod
from tests import jobs, support
from tests.support import mesh_on

ROWS, ROOM = 6, 40
XY = ("x", "y")
# The devices of each group are given by their places in a 2x4 mesh.
PATTERNS = {
    "y": ("y", None, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    "x": ("x", None, [[0, 4], [1, 5], [2, 6], [3, 7]]),
    "y, x": (("y", "x"), None, [[0, 4, 1, 5, 2, 6, 3, 7]]),
    "index groups": ("y", [[3, 0], [1, 2]], [[3, 0], [1, 2], [7, 4], [5, 6]]),
}


def random_plan(seed, groups, slices, room=ROOM):
    """Returns the four arrays of offsets and sizes, each with a row for each device."""
    random, count = np.random.default_rng(seed), len(groups[0]) * slices
    starts, sent, places, received = np.zeros((4, sum(map(len, groups)), count), np.int32)
    for group in groups:
        for j, receiver in enumerate(group):
            end = 0
            for k in random.permutation(count):
                sender, slot = group[k // slices], j * slices + k % slices
                end = min(end + random.integers(2), room)
                size = min(random.integers(4), room - end)
                starts[sender, slot] = random.integers(ROWS - size + 1)
                sent[sender, slot] = received[receiver, k] = size
                places[sender, slot] = end if size else random.integers(room)
                end += size
    return starts, sent, places, received


def by_numpy(operand, output, plan, groups):
    result, (starts, sent, places, _) = output.copy(), plan
    slices = starts.shape[1] // len(groups[0])
    for group in groups:
        for sender in group:
            for slot, size in enumerate(sent[sender]):
                rows = operand[sender, starts[sender, slot] :][:size]
                result[group[slot // slices], places[sender, slot] :][:size] = rows
    return result


def exchange(mesh, axis, index_groups=None):
    def body(*arrays):
        rows = (each[0] for each in arrays)
        return lax.ragged_all_to_all(*rows, axis_name=axis, axis_index_groups=index_groups)[None]

    spec = P(mesh.axis_names)
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))


def data(devices=8, row=(3,), dtype=np.float32):
    operand = np.arange(devices * ROWS * np.prod(row, dtype=int)).reshape(devices, ROWS, *row)
    return operand.astype(dtype), np.full((devices, ROOM, *row), -1, dtype)


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_rows_arrive_where_their_senders_say(pattern, mode):
    axis, index_groups, groups = PATTERNS[pattern]

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(st.integers(0, 1000), st.sampled_from([(1, ()), (2, (2, 3))]))
    def check(seed, form):
        (slices, row), dtype = form, np.int32 if form[1] else jax.numpy.bfloat16
        arrays, plan = data(row=row, dtype=dtype), random_plan(seed, groups, slices)
        np.testing.assert_array_equal(mapped(*arrays, *plan), by_numpy(*arrays, plan, groups))

    with support.attached("v5e-8", mode=mode):
        mapped = exchange(mesh_on(), axis, index_groups)
        check()


def test_it_folds_on_a_large_pod():
    groups = [[*range(512)]]
    arrays, plan = data(512), random_plan(0, groups, 1)
    with support.attached("v5p:8x8x8") as devices:
        result = exchange(Mesh(devices, "x"), "x")(*arrays, *plan)
        np.testing.assert_array_equal(result, by_numpy(*arrays, plan, groups))


def test_the_gradient_goes_back_to_the_rows_that_were_sent():
    ones, evens = np.ones((8, 8), np.int32), 2 * np.arange(8, dtype=np.int32)
    plan = 0 * ones + np.arange(8), ones, ones * evens[:, None], ones
    operand, output = np.zeros((8, 9, 3), np.float32), np.zeros((8, 16, 3), np.float32)
    weights = np.random.default_rng(0).standard_normal(output.shape, np.float32)
    mapped = exchange(mesh_on(), ("x", "y"))
    to_operand, to_output = jax.grad(lambda *x: (mapped(*x, *plan) * weights).sum(), (0, 1))(
        operand, output
    )
    np.testing.assert_array_equal(to_operand[:, :8], weights[:, ::2].swapaxes(0, 1))
    np.testing.assert_array_equal(to_operand[:, 8], 0)
    np.testing.assert_array_equal(to_output, weights * (np.arange(16) % 2)[:, None])


def test_analyze_lists_it_as_one_collective():
    operand, output = data(row=(128,))
    plan = random_plan(0, PATTERNS["y"][2], 1)
    analysis = pocketpod.analyze(exchange(mesh_on(), "y").lower(operand, output, *plan))
    (only,) = analysis.collectives
    assert (only.kind, only.bytes, only.axes) == ("ragged-all-to-all", operand[0].nbytes, ("y",))
    assert only.source.startswith(__file__)


def test_sizes_that_do_not_go_with_the_devices_are_refused():
    call = functools.partial(exchange(mesh_on(), "y"), *data())
    with pytest.raises(ValueError, match=r"multiple of its 4 devices. They have 3, 3, 3, 3"):
        call(*np.zeros((4, 8, 3), np.int32))


def sound_plan():
    """In each group of four, every device sends its i-th row to device i, into the sender's row."""
    senders, receivers = np.indices((8, 4), np.int32)
    return [receivers, np.ones((8, 4), np.int32), senders % 4, np.ones((8, 4), np.int32)]


def line_in(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


# Each changes one number, in slot 2 of device 5, which is device 1 of its group.
MISTAKES = {
    "recv_sizes": (3, 0, r"device 2 .* sends 1 rows to device 1 .* expects 0 \(recv_sizes\[2\]\)"),
    "send_sizes": (1, 0, r"device 1 .* sends 0 rows to device 2 \(send_sizes\[2\]\).* expects 1"),
    "negative size": (1, -1, "sends -1 rows .* cannot be negative"),
    "past the operand": (0, ROWS, f"from row {ROWS} on .* the operand has {ROWS} rows"),
    "before the operand": (0, -1, "from row -1 on .* out of bounds"),
    "past the output": (2, ROOM, f"for row {ROOM} on .* the output has {ROOM} rows"),
    "far past the output": (2, 2**31 - 1, "for row 2147483647 on .* out of bounds"),
    "before the output": (2, -1, "for row -1 on .* out of bounds"),
    "overlap": (2, 3, "for row 3 on .* another slice fills the rows up to 4"),
}


@pytest.mark.parametrize("mode", ["spmd", "fold", "dry"])
def test_a_plan_that_would_lose_rows_is_an_error_with_its_line(mode):
    line = line_in(exchange, "ragged_all_to_all")
    with support.attached("v5e-8", mode=mode):
        mapped = exchange(mesh_on(), "y")
        for array, value, message in MISTAKES.values():
            plan = sound_plan()
            plan[array][5, 2] = value
            whole = f"^INVALID_ARGUMENT: ragged_all_to_all at .*ragged_test.py:{line}: .*{message}"
            with pytest.raises(jax.errors.JaxRuntimeError, match=whole):
                mapped(*data(), *plan).block_until_ready()
        expected = by_numpy(*data(), sound_plan(), PATTERNS["y"][2])
        np.testing.assert_array_equal(mapped(*data(), *sound_plan()), expected)


def test_the_offsets_of_an_empty_slice_do_not_matter():
    plan = sound_plan()
    plan[0][5, 2], plan[1][5, 2], plan[2][5, 2], plan[3][6, 1] = -9, 0, 10 * ROOM, 0
    expected = by_numpy(*data(), plan, PATTERNS["y"][2])
    np.testing.assert_array_equal(exchange(mesh_on(), "y")(*data(), *plan), expected)


def test_an_operand_without_rows_cannot_send_any():
    operand, output = data()
    with pytest.raises(jax.errors.JaxRuntimeError, match="has 0 rows"):
        exchange(mesh_on(), "y")(operand[:, :0], output, *sound_plan()).block_until_ready()


def test_a_gradient_fails_even_if_its_forward_pass_is_never_run():
    (operand, output), plan = data(), sound_plan()
    plan[3][5, 2] = 0
    gradient = jax.jit(jax.grad(lambda x: exchange(mesh_on(), "y")(x, output, *plan).sum()))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"ragged_test.py:\d+: .*recv_sizes"):
        gradient(operand).block_until_ready()


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_it_is_checked_in_a_shard_map_that_leaves_an_axis_to_the_compiler(mode):
    def body(*arrays):
        return lax.ragged_all_to_all(*(each[0] for each in arrays), axis_name="y")[None]

    arrays, plan = data(4), [each[:4] for each in sound_plan()]
    specs = {"in_specs": P("y"), "out_specs": P("y"), "axis_names": {"y"}}
    with support.in_mode(mode):
        mapped = jax.jit(jax.shard_map(body, mesh=mesh_on(), **specs))
        expected = by_numpy(*arrays, plan, [[0, 1, 2, 3]])
        np.testing.assert_array_equal(mapped(*arrays, *plan), expected)
        plan[3][2, 1] = 0
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"to device 2 .* expects 0"):
            mapped(*arrays, *plan).block_until_ready()


def test_under_vmap_no_row_lands_in_the_next_element():
    def body(*arrays):
        one = functools.partial(lax.ragged_all_to_all, axis_name="y")
        return jax.vmap(one)(*(each[0] for each in arrays))[None]

    mapped = jax.jit(jax.shard_map(body, mesh=mesh_on(), in_specs=P(XY), out_specs=P(XY)))
    arrays = [np.stack([each, each], 1) for each in (*data(), *sound_plan())]
    expected = by_numpy(*data(), sound_plan(), PATTERNS["y"][2])
    np.testing.assert_array_equal(mapped(*arrays), np.stack([expected] * 2, 1))
    arrays[4][5, 0, 2] = ROOM + 9
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"py:\d+: element 0 .* out of bounds"):
        mapped(*arrays).block_until_ready()


@pytest.mark.parametrize(("pattern", "argument"), [("index groups", 0), ("y", 1)])
def test_a_gradient_that_an_older_jax_gets_wrong_is_right_or_refused(pattern, argument):
    """The exchange is linear, so the gradient of its sum counts the copies of each row."""
    (axis, index_groups, groups), arrays = PATTERNS[pattern], data(row=())
    count = len(groups[0])
    plan = [each[:, :count].copy() for each in sound_plan()]
    for group in groups:
        plan[2][group] = np.maximum(np.arange(count) - 1, 0)[:, None]
        plan[1][group[0]] = plan[3][group, 0] = 0
    mapped = exchange(mesh_on(), axis, index_groups)
    gradient = jax.jit(jax.grad(lambda *arrays: mapped(*arrays, *plan).sum(), argument))
    if jax.__version_info__ < (0, 12, 1):
        with pytest.raises(RuntimeError, match=r"on a TPU too\. Upgrade JAX"):
            gradient(*arrays).block_until_ready()
    else:
        expected = np.isin(arrays[0], by_numpy(*arrays, plan, groups))
        expected = by_numpy(*arrays, plan, groups) == -1 if argument else expected
        np.testing.assert_array_equal(gradient(*arrays), expected)


def test_of_two_exchanges_the_one_that_is_wrong_is_named():
    def body(x, y, right, wrong):
        y = lax.ragged_all_to_all(x[0], y[0], *(each[0] for each in right), axis_name="y")
        return lax.ragged_all_to_all(x[0], y, *(each[0] for each in wrong), axis_name="y")

    wrong = sound_plan()
    wrong[3][0, 0] = 2
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"py:{line_in(body, 'in wrong')}: "):
        support.each_device(body, mesh_on())(*data(), sound_plan(), wrong).block_until_ready()


@pytest.mark.parametrize("mode", ["spmd", "fold"])
def test_saved_and_exported_programs_keep_the_check(mode):
    wrong = sound_plan()
    wrong[3][0, 0] = 2
    with support.in_mode(mode):
        mapped = exchange(mesh_on(), "y")
        arguments = [support.shard(x, mesh_on(), ("x", "y")) for x in (*data(), *sound_plan())]
        saved = serialize_executable.serialize(mapped.lower(*arguments).compile())
        for program in (
            serialize_executable.deserialize_and_load(*saved),
            jax.jit(jax.export.export(mapped)(*arguments).call),
        ):
            expected = by_numpy(*data(), sound_plan(), PATTERNS["y"][2])
            np.testing.assert_array_equal(program(*arguments), expected)
            with pytest.raises(jax.errors.JaxRuntimeError, match="recv_sizes"):
                program(*arguments[:2], *wrong).block_until_ready()


def test_a_mistake_on_one_host_fails_the_program_on_all(tmp_path):
    code = """
        def body(x):
            me, each = jax.lax.axis_index("x"), jnp.arange(8)
            plan = each, jnp.ones(8, int), me + 0 * each, jnp.full(8, 1 + (me == 7))
            return jax.lax.ragged_all_to_all(x, x, *plan, axis_name="x")
        mapped = jax.shard_map(body, mesh=over().mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        try:
            jax.jit(mapped)(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print("to device 7 (send_sizes[7]), which expects 2" in str(error), x.sum())
    """
    result = jobs.run(jobs.script(tmp_path, code))
    assert [jobs.lines_of(host, result.stdout) for host in (0, 1)] == [["True 2016.0"]] * 2, result
