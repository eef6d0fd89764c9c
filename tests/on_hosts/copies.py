"""`jax.device_put` between hosts, on the same pod as programs.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import PartitionSpec as P

from tests.on_hosts.support import assert_holds, over, spread

HOST = jax.process_index()
VALUES = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)


@pytest.mark.parametrize("spec", [P("x"), P()])
@pytest.mark.parametrize(("source", "target"), [((0,), (3,)), ((0, 1), (2, 3)), ((0, 1), (1, 2))])
def test_a_tree_moves_to_other_hosts(source, target, spec):
    tree = {
        str(dtype): (VALUES % 7).astype(dtype)
        for dtype in (np.float32, jnp.bfloat16, jnp.int4, bool)
    } | {"empty": VALUES[:, :0], "large": np.arange(1 << 20, dtype=np.int32)}
    there = over(*target, spec=spec)
    moved = jax.device_put({k: spread(v, over(*source, spec=spec)) for k, v in tree.items()}, there)
    for name, values in tree.items():
        assert moved[name].sharding == there
        assert_holds(moved[name], values)


def test_only_the_hosts_concerned_need_to_call_it():
    for source, target in [(0, 1), (2, 1), (1, 3), (0, 2)]:
        if HOST in (source, target):
            moved = jax.device_put(spread(VALUES + source, over(source)), over(target))
            assert_holds(moved, VALUES + source)


def test_a_source_that_is_donated_afterwards_arrives_as_it_was():
    clear = jax.jit(lambda x: 0 * x, donate_argnums=0)
    x = spread(VALUES, over(0)) + 1
    moved = jax.device_put(x, over(1))
    clear(x).block_until_ready()
    assert_holds(moved, VALUES + 1)


def test_copies_and_collectives_in_turn_without_a_wait():
    left, right = over(0, 1), over(2, 3)
    steps = {s: jax.jit(lambda x: jnp.roll(x, 1, 0) + 1, out_shardings=s) for s in (left, right)}
    x, y, everywhere = spread(VALUES, left), spread(-VALUES, right), spread(VALUES, over())
    for _ in range(20):
        x, y = jax.device_put(steps[right](y), left), jax.device_put(steps[left](x), right)
        everywhere = everywhere[::-1]
    assert_holds(x, np.roll(VALUES, 20, 0) + 20)
    assert_holds(y, np.roll(-VALUES, 20, 0) + 20)
    assert_holds(everywhere, VALUES)


def test_the_two_ends_may_call_it_on_either_side_of_a_collective():
    x, everywhere = spread(VALUES, over(0)), spread(VALUES, over())
    moved = jax.device_put(x, over(1)) if HOST == 1 else None
    assert everywhere.sum() == VALUES.sum()
    assert_holds(moved if HOST == 1 else jax.device_put(x, over(1)), VALUES)


def test_a_source_may_have_another_layout_or_memory_kind():
    by_column = jax.jit(lambda x: x + 1, out_shardings=Format(Layout((1, 0)), over(0)))
    moved = jax.device_put(by_column(spread(VALUES, over(0))), over(1))
    assert_holds(moved + 1, VALUES + 2)
    offloaded = spread(VALUES, over(1).with_memory_kind("pinned_host"))
    assert_holds(jax.device_put(offloaded, over(2)), VALUES)


def test_ends_that_disagree_on_the_shape_get_an_error_and_no_numbers():
    values = VALUES.reshape(128, 2) if HOST == 0 else VALUES
    moved = jax.device_put(spread(values, over(0)), over(1))
    if HOST == 1:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"from host 0 to host 1.*shapes"):
            moved.block_until_ready()
    assert_holds(jax.device_put(spread(VALUES, over(0)), over(1)), VALUES)
