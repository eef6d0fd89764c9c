"""A plan takes the right program for the step in the loops that people write."""

import json

import pytest

from tests import support

LOOPS = """
import itertools, sys, time

import jax, jax.numpy as jnp

N = 8192
forever = itertools.count()
jit = jax.jit

def loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x.sum()

@jit
def make_layer(key):
    w = jax.random.normal(key, (N, N))
    return w @ w.T

@jit
def normalize(x):
    return x / 2

@jit
def evaluate(params, x):
    return loss(params, x)

@jit
def gradient(params, x):
    return jax.grad(loss)(params, x)

@jit
def update(params, moments, grads):
    moments = [m / 2 + g for m, g in zip(moments, grads)]
    return [w - m for w, m in zip(params, moments)], moments

@jit
def train_step(params, moments, x):
    return update(params, moments, gradient(params, x))

@jit
def accumulate(params, grads, x):
    return jax.tree.map(jnp.add, grads, gradient(params, x))

@jit
def descend(params, grads):
    return jax.tree.map(jnp.subtract, params, grads)

@jit
def checked(params, x):
    jax.debug.callback(lambda: 1 / 0)
    return gradient(params, x)

@jit
def train_second(params, moments, x):
    return update(params, moments, gradient(params, 2 * x))

way = sys.argv[1]
x = jnp.ones((4096, N))
if way == "after other loops":
    for _ in range(30):
        x = normalize(x) * 1
if way == "gives up":
    sys.exit()
params = [make_layer(jax.random.key(i)) for i in range(3)]
if way == "inference":
    for _ in forever:
        evaluate(params, x)
if way == "stencil":
    for _ in forever:
        x = normalize(x)
if way == "accumulates":
    for _ in forever:
        grads = jax.tree.map(jnp.zeros_like, params)
        for _ in range(4):
            grads = accumulate(params, grads, x)
        params = descend(params, grads)
if way == "sums outside":
    for _ in forever:
        grads = gradient(params, x)
        for _ in range(3):
            grads = jax.tree.map(jnp.add, grads, gradient(params, x))
        params = descend(params, grads)
if way == "pmap":
    params, x = jax.tree.map(lambda x: x[None], (params, x))
    step = jax.pmap(lambda params, x: descend(params, gradient(params, x)))
    for _ in forever:
        params = step(params, x)
if way == "own pod":
    sys.exit()
if way == "faulty":
    for _ in forever:
        params = checked(params, x)
moments = [jnp.zeros_like(w) for w in params]
if way == "after other loops":
    for _ in range(30):
        evaluate(params, x)
        time.sleep(0.2)
if way == "split":
    for _ in forever:
        params, moments = update(params, moments, gradient(params, normalize(x)))
        x = normalize(normalize(normalize(normalize(x))))
        time.sleep(0.1)
if way == "evaluates first":
    for i in forever:
        params, moments = train_step(params, moments, x)
        for _ in range(150 * (i == 0)):
            evaluate(params, x)
if way == "two updates":
    second = [make_layer(jax.random.key(0))], [jnp.zeros((N, N))]
    for _ in forever:
        for _ in range(5):
            params, moments = train_step(params, moments, x)
        second = train_second(*second, x)
if way == "logs first":
    for i in forever:
        params, moments = train_step(params, moments, x)
        if i == 0:
            loss([w * w for w in params], x)
if way == "sleeps":
    spare = jnp.ones((4096, N))
    for _ in range(3):
        params, moments = train_step(params, moments, x)
    time.sleep(3600)
if way == "stages":
    stage = jit(lambda w, x, y: jax.grad(loss)([w], x * y[:, :1])[0])
    for _ in forever:
        grads = [stage(params[0], x, x), stage(params[1], x, jnp.ones((4096, 2), int))]
if way == "buckets":
    for rows in itertools.cycle([1024, 2048, 4096]):
        params, moments = train_step(params, moments, jnp.ones((rows, N), jnp.int8))
if way == "once":
    sys.exit(train_step(params, moments, x) and 0)
if way == "hoards":
    kept = [gradient(params, x) for _ in forever]
for _ in forever:
    params, moments = train_step(params, moments, x)
"""
OWN_POD = 'import sys, pocketpod\nif sys.argv[1] == "own pod": pocketpod.configure("v4-8")\n'


def plan(folder, *flags, ways, opening=OWN_POD):
    (folder / "loops.py").write_text(opening + LOOPS)
    arguments = "--topology", "v5e-1", "--json", "--report", "out", "--vary", f"way={ways}", *flags
    program = "loops.py", "{way}"
    result = support.python("-m", "pocketpod", "plan", *arguments, *program, cwd=folder)
    rows = json.loads(result.stdout or pytest.fail(result.stderr))["candidates"]
    for row in rows:
        report = json.loads((folder / "out" / row["report"] / "report.json").read_text())
        row["programs"] = {each["name"]: each for each in report["programs"]}
        row["all programs"] = report["programs"]
        row["calls"] = row["programs"].get(row["step"], {}).get("calls")
    return {row["values"]["way"]: row for row in rows}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    ways = "split,accumulates,pmap,after other loops,inference,stencil,once,hoards,faulty,own pod"
    ways += ",sums outside,evaluates first,two updates,buckets,gives up,logs first,sleeps,stages"
    return plan(tmp_path_factory.mktemp("loops"), ways=ways)


@pytest.mark.parametrize(
    ("way", "step", "most_calls"),
    [
        ("after other loops", "jit_train_step", 2),
        ("evaluates first", "jit_train_step", 3),
        ("logs first", "jit_train_step", 3),
        ("sleeps", "jit_train_step", 3),
        ("inference", "jit_evaluate", 100),
        ("stencil", "jit_normalize", 1000),
        ("pmap", "jit__fun", 3),
        ("once", "jit_train_step", 1),
    ],
)
def test_the_step_is_found_and_the_run_ends_there(rows, way, step, most_calls):
    assert (rows[way]["outcome"], rows[way]["step"]) == ("fits", step), rows[way]["cause"]
    assert rows[way]["calls"] <= most_calls


@pytest.mark.parametrize(
    ("way", "calls"),
    [
        ("split", {"jit_gradient": 1, "jit_update": 1}),
        ("accumulates", {"jit_accumulate": 4, "jit_descend": 1}),
        ("two updates", {"jit_train_step": 5, "jit_train_second": 1}),
    ],
)
def test_a_step_of_several_programs_takes_the_time_of_all(rows, way, calls):
    row = rows[way]
    seconds = sum(n * row["programs"][name]["expected_seconds"] for name, n in calls.items())
    assert row["step"] == " + ".join(f"{n} x {k}" if n > 1 else k for k, n in calls.items())
    assert row["expected_seconds"] == pytest.approx(seconds)
    assert sum(row["breakdown"].values()) == pytest.approx(seconds)


def test_an_update_outside_jit_counts(rows):
    row, calls = rows["sums outside"], {"jit_gradient": 4, "jit_descend": 1, "jit_add": 9}
    seconds = sum(n * row["programs"][name]["expected_seconds"] for name, n in calls.items())
    assert row["step"] == "4 x jit_gradient + jit_descend + ops outside jit"
    assert row["expected_seconds"] == pytest.approx(seconds)


def test_a_step_that_is_compiled_for_several_lengths_takes_their_mean_time(rows):
    row = rows["buckets"]
    times = [it["expected_seconds"] for it in row["all programs"] if it["name"] == row["step"]]
    assert (row["step"], len({*times})) == ("jit_train_step", 3)
    assert row["expected_seconds"] == pytest.approx(sum(times) / 3)


def test_stages_that_share_a_function_are_added_up(rows):
    programs = rows["stages"]["all programs"]
    first, second = (it["expected_seconds"] for it in programs if it["name"] == "jit__lambda")
    assert rows["stages"]["expected_seconds"] == pytest.approx(first + second)


def test_a_run_that_ends_before_the_step_of_the_others_does_not_win(rows):
    assert rows["gives up"]["outcome"] == "failed"
    assert "It ended before" in rows["gives up"]["cause"]


def test_what_makes_the_steps_time_doubtful_is_said(rows):
    assert rows["after other loops"]["caveats"] == rows["logs first"]["caveats"] == []
    assert "time of jit_normalize between steps is not counted" in rows["split"]["caveats"][0]
    assert "may be an evaluation" in rows["inference"]["caveats"][0]
    assert "has no products" in rows["stencil"]["caveats"][0]
    assert "not repeated" in rows["once"]["caveats"][0]


def test_a_loop_that_fills_the_memory_is_too_big(rows):
    row = rows["hoards"]
    assert row["outcome"] == "too-big"
    assert row["hbm_limit_bytes"] < row["peak_hbm_bytes"] < row["hbm_limit_bytes"] + (1 << 30)


def test_an_error_inside_the_step_is_not_lost_by_stopping(rows):
    assert rows["faulty"]["outcome"] == "failed"
    assert "ZeroDivisionError" in rows["faulty"]["cause"]


def test_a_script_that_chooses_its_own_pod_is_not_ranked_as_another(rows):
    assert rows["own pod"]["outcome"] == "failed"
    assert "has chosen v4:2x2x1" in rows["own pod"]["cause"]


def test_a_flag_picks_another_step(tmp_path):
    rows = plan(tmp_path, "--step", "jit(evaluate)", ways="after other loops,once")
    assert (rows["after other loops"]["step"], rows["after other loops"]["calls"]) == (
        "jit_evaluate",
        2,
    )
    assert "no program 'jit(evaluate)', but has jit_" in rows["once"]["cause"]


def test_a_misspelt_step_does_not_cost_the_whole_time_limit(tmp_path):
    impatient = "import jax, pocketpod.report.step.watcher as w\nw._LONG_PATIENCE_SECONDS = 0\n"
    rows = plan(tmp_path, "--step", "train", ways="plain", opening=impatient)
    assert rows["plain"]["cause"].startswith("It has no program 'train'")
    assert rows["plain"]["cause"].endswith("Did you mean 'train_step'?")
