"""The search for the largest value that fits finds what a scan of all values does, in few runs."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pocketpod.planning.measurement import Measurement
from pocketpod.planning.search import LargestSearch
from pocketpod.planning.space import Space
from pocketpod.planning.sweep import Sweep

LIMIT = 10**10


def search(values, needed, *, fails=lambda _: False, start=None, devices=16, tells_size=True):
    """Runs a search on a script that needs `needed(value)` bytes, and returns it."""
    found = LargestSearch(values, devices, start)
    while (value := found.next_value()) is not None:
        assert value in values
        assert value not in found.tried
        size = round(needed(value))
        if fails(value):
            found.tried[value] = Measurement("failed")
        elif tells_size:
            outcome = "fits" if size <= LIMIT else "too-big"
            found.tried[value] = Measurement(outcome, None, size, LIMIT, argument_bytes=LIMIT // 20)
        else:
            found.tried[value] = Measurement("fits" if size <= LIMIT else "too-big")
    return found


def linear(answer):
    return lambda value: LIMIT * (0.2 + 0.8 * value / (answer + 0.5))


SHAPES = {
    "linear": linear,
    "quadratic": lambda answer: lambda value: LIMIT * (0.1 + 0.9 * (value / (answer + 0.5)) ** 2),
    "root": lambda answer: lambda value: LIMIT * (value / (answer + 0.5)) ** 0.5,
    "cliff": lambda answer: lambda value: LIMIT * (0.5 if value <= answer else 1000),
    # A compiler that recomputes values keeps a program just under the limit for a long time.
    "plateau": lambda answer: lambda value: LIMIT + value - answer,
}


@settings(max_examples=500)
@given(st.data(), st.sampled_from([*SHAPES]), st.integers(1, 5000), st.booleans())
def test_any_growing_memory_takes_logarithmically_many_runs(data, shape, last, tells_size):
    answer = data.draw(st.integers(0, last + 3))
    start = data.draw(st.none() | st.integers(1, last))
    found = search(range(1, last + 1), SHAPES[shape](answer), start=start, tells_size=tells_size)
    assert found.largest == (min(answer, last) or None)
    assert found.answer == max(min(answer, last), 1)
    assert len(found.tried) <= 2 * math.log2(last) + 6


@pytest.mark.parametrize("last", [64, 10**6, 10**15])
def test_linear_memory_takes_four_runs_however_long_the_range_is(last):
    runs = [search(range(1, last + 1), linear(answer)) for answer in range(1, 65)]
    assert [each.largest for each in runs] == [*range(1, 65)]
    assert max(len(each.tried) for each in runs) == 4


def test_a_right_start_takes_two_runs():
    assert [*search(range(1, 65), linear(23), start=23).tried] == [23, 24]


@pytest.mark.parametrize("values", [range(8, 513, 8), [1, 2, 4, 8, 16, 32, 64, 128]])
def test_only_the_given_values_are_tried(values):
    assert search(values, linear(100)).largest == max(each for each in values if each <= 100)


@settings(max_examples=500)
@given(
    st.sampled_from([range(1, 4097), range(8, 4097, 8), range(6, 5000, 2), [*range(16, 4097, 16)]]),
    st.sampled_from([2, 3, 8, 16, 48, 64, 256]),
    st.sampled_from([4, 16, 256]),
    st.integers(768, 5000),
)
def test_a_batch_that_must_be_divisible_is_found_among_its_multiples(values, unit, devices, answer):
    found = search(values, linear(answer), fails=lambda n: n % unit, devices=devices)
    assert found.largest == max(n for n in values if n <= answer and n % unit == 0)
    assert len(found.tried) <= 20
    assert found.bound is None or found.tried[found.bound].outcome == "too-big"


@pytest.mark.parametrize("most", range(1, 40))
def test_a_limit_of_the_scripts_own_is_found_too(most):
    found = search(range(1, 65), linear(50), fails=lambda n: n > most)
    assert found.largest == most
    assert len(found.tried) <= 12


@settings(max_examples=500)
@given(
    st.sampled_from([range(1, 4097), range(6, 5000, 2), [*range(16, 4097, 16)]]),
    st.sampled_from([2, 3, 4, 16, 48, 256]),
    st.integers(768, 5000),
    st.integers(768, 5000),
)
@example(range(1, 4097), 2, 3074, 5000)
@example(range(6, 5000, 2), 4, 1687, 2452)
def test_a_batch_may_both_have_to_be_divisible_and_have_a_limit(values, unit, most, answer):
    found = search(values, linear(answer), fails=lambda n: n % unit or n > most, start=768)
    assert found.largest == max(n for n in values if n <= min(most, answer) and n % unit == 0)
    assert len(found.tried) <= 40


@pytest.mark.parametrize(
    ("values", "unit", "answer", "devices", "largest"),
    [(range(8, 4097, 8), 16, 4408, 4, 4096), (range(1, 200), 64, 86, 256, 64)],
)
def test_a_wrong_guess_of_the_unit_is_corrected(values, unit, answer, devices, largest):
    found = search(values, linear(answer), fails=lambda n: n % unit, devices=devices)
    assert found.largest == largest


@pytest.mark.parametrize("broken", range(1, 30))
def test_one_value_that_fails_hides_no_other(broken):
    found = search(range(1, 65), linear(23), fails=lambda n: n == broken)
    assert found.largest == (22 if broken == 23 else 23)


def test_a_script_that_always_fails_is_given_up_after_four_runs():
    found = search(range(1, 10**6), linear(5), fails=lambda _: True)
    assert (len(found.tried), found.answer) == (4, 1)


def test_values_that_fail_below_one_that_is_too_big_are_not_tried_one_by_one():
    found = search(range(1, 5000), linear(10), fails=lambda n: n < 999)
    assert (found.largest, found.tried[found.answer].outcome) == (None, "too-big")
    assert len(found.tried) <= 30


def test_a_run_that_only_set_things_up_fails_beside_a_real_step_and_is_not_resumed():
    def fits(products, is_repeated):
        breakdown = {"products": products, "kernels": 0}
        return Measurement("fits", step="jit_f", is_repeated=is_repeated, breakdown=breakdown)

    def left_to_run(*results):
        space = Space.of(["v5e-1"], [1], {"i": range(len(results))}, {})
        sweep = Sweep(space, space.points(), lambda point: {0: results[point.values["i"]]})
        return [trial.point.values["i"] for trial in iter(sweep.take, None)]

    assert left_to_run(fits(0, False), fits(1, True), fits(1, False), fits(0, True)) == [0]
    assert left_to_run(fits(0, False), fits(0, True)) == []
