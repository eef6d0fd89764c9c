"""`lax.ragged_all_to_all`, against loops over NumPy arrays."""

import functools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pocketpod
from tests import support
from tests.support import mesh_on

ROWS, ROOM = 6, 40
# The devices of each group are given by their places in a 2x4 mesh.
PATTERNS = {
    "y": ("y", None, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    "x": ("x", None, [[0, 4], [1, 5], [2, 6], [3, 7]]),
    "y, x": (("y", "x"), None, [[0, 4, 1, 5, 2, 6, 3, 7]]),
    "index groups": ("y", [[3, 0], [1, 2]], [[3, 0], [1, 2], [7, 4], [5, 6]]),
}


def random_plan(seed, groups, slices, room=ROOM):
    """The four arrays of offsets and sizes, each with a row for each device."""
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
    with pytest.raises(ValueError, match=r"multiple of its 4 devices. They have 3, 3, 3"):
        call(*np.zeros((4, 8, 3), np.int32))
