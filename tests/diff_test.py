"""`pocketpod diff`, on the reports of real runs and on edited copies of them."""

import copy
import itertools
import json
import re
import shutil
import signal

import numpy as np
import pytest
from markdown_it import MarkdownIt

import pocketpod
from pocketpod import cli
from pocketpod.report.diff import pairing, reading
from tests import support

# tests/data/report_0.1.0.json is the report of this script too.
SCRIPT = """\
import jax
import jax.numpy as jnp
import numpy as np

mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("slice", "chip"))
rows = jax.NamedSharding(mesh, jax.P(("slice", "chip")))
by_chip = jax.NamedSharding(mesh, jax.P("chip"))
whole = jax.NamedSharding(mesh, jax.P())


def step(w, x):
    y = jnp.tanh(x @ w)
    y = jax.lax.with_sharding_constraint(y, rows)
    return w * 0.9, y * 2


def after_steps(w):
    return w / 2


w = jax.jit(lambda: jnp.ones((16384, 16384)), out_shardings=by_chip)()
make_batch = jax.jit(lambda: jnp.ones((4096, 16384)), out_shardings=rows)
for _ in range(3):
    w, y = jax.jit(step, out_shardings=(by_chip, rows))(w, make_batch())
w = jax.jit(after_steps)(w)
np.asarray(jnp.ones(64, device=rows))
"""
WEIGHT_BYTES, BATCH_BYTES = 16384 * 16384 * 4, 4096 * 16384 * 4
MOVED = (
    SCRIPT.replace("\n\ndef step", "\n" * 9 + "def step")
    .replace("\nmake_batch = ", "\n\n\nmake_batch = ")
    .replace("step", "update")
    .replace("range(3)", "range(5)")
    + "float(jnp.arange(8.0, device=rows).sum() + 1)\n"
)
GATHERING = (
    MOVED.replace("(y, rows)", "(y, whole)")
    .replace("y * 2", "jnp.cumsum(y, axis=0)")
    .replace("(by_chip, rows)", "(by_chip, whole)")
)
OLD_REPORT = support.ROOT / "tests/data/report_0.1.0.json"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Runs each script in a checkout of its own, and returns the reports' folders by name."""
    scripts = {"base": SCRIPT, "moved": MOVED, "gathering": GATHERING}
    folders = {name: tmp_path_factory.mktemp(name) for name in scripts}
    flags = ["--topology", "v5e:2x2", "--slices", "2", "--mode", "dry", "--report", "out"]
    for name, folder in folders.items():
        (folder / "train.py").write_text(scripts[name])
        result = support.python("-m", "pocketpod", "run", *flags, "train.py", cwd=folder)
        assert result.returncode == 0, result.stderr
    return {name: folder / "out" for name, folder in folders.items()}


@pytest.fixture
def base(real):
    return json.loads((real["base"] / "report.json").read_text())


@pytest.fixture
def after(base):
    return copy.deepcopy(base)


@pytest.fixture
def diff(capsys, tmp_path, monkeypatch):
    """Runs the command on paths or on reports' data. Returns its exit code and all its output."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        words = [*arguments]
        for i, each in enumerate(arguments):
            if isinstance(each, dict):
                words[i] = tmp_path / f"{i}.json"
                words[i].write_text(json.dumps(each))
        code = 0
        try:
            cli.main(["diff", *map(str, words)])
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def judge(diff):
    def run(before, after, limit="5%"):
        code, output = diff(before, after, "--fail-over", limit, "--format", "json")
        result = json.loads(output)
        assert (result["version"], code) == (1, 3 * result["fails"])
        return result

    return run


def step_of(report):
    return next(each for each in report["programs"] if each["name"] == "jit_step")


def scaled(program, factor, **keys):
    """Returns a copy of a program with all of its costs multiplied, as by a larger batch."""
    program = copy.deepcopy(program) | keys
    program["expected_seconds"] *= factor
    program["flops"] *= factor
    program["memory"]["total_bytes"] *= factor
    program["seconds"] = {key: factor * each for key, each in program["seconds"].items()}
    for each in program["collectives"]:
        each["bytes"] *= factor
    return program


def regressed(result):
    return {(each["program"], each["figure"]) for each in result["regressions"]}


def words(output):
    return " ".join(output.split())


def line_number(script, text):
    return script[: script.index(text)].count("\n") + 1


def test_a_run_equals_itself_without_importing_jax(real):
    code = """
        import sys
        from pocketpod import cli
        cli.main(["diff", sys.argv[1], sys.argv[1] + "/report.json", "--fail-over", "0"])
        assert "jax" not in sys.modules
    """
    assert support.output_of(code, real["base"]).startswith("No change on 2 slices of v5e:2x2.")


def test_moving_and_renaming_code_and_taking_more_steps_changes_nothing(real, base, judge, diff):
    result = judge(real["base"], real["moved"], "0")
    assert not result["fails"]
    step = result["programs"][0]
    assert (step["before"]["name"], step["after"]["name"]) == ("jit_step", "jit_update")
    assert {each["change"] for each in step["figures"].values()} == {0}
    assert {each["code"] for each in base["findings"]} >= {"not-donated", "multi-host-read"}
    assert len(result["findings"]["accepted"]) == len(base["findings"])
    assert "jit_update (was jit_step; 5 calls, was 3)" in diff(real["base"], real["moved"])[1]


def test_a_new_gather_between_slices_fails_and_is_traced_to_its_line(real, judge):
    result = judge(real["base"], real["gathering"])
    assert regressed(result) >= {
        ("jit_update", "seconds"),
        ("jit_update", "traffic_bytes"),
        ("jit_update", "traffic_between_slices_bytes"),
    }
    step = result["programs"][0]
    between = step["figures"]["traffic_between_slices_bytes"]
    assert between == {"before": 0, "after": BATCH_BYTES, "change": None}
    assert step["traffic_by_kind"]["all-gather"]["after"] == WEIGHT_BYTES + BATCH_BYTES
    (line,) = (each for each in step["lines"] if each["figure"] == "traffic_bytes")
    assert line["growth"] == BATCH_BYTES  # The weights' gather has only moved.
    assert line["after"].endswith(f"train.py:{line_number(GATHERING, 'jnp.tanh')}")
    assert [each["code"] for each in result["findings"]["new"]] == ["replicated-array"]


def test_only_fail_over_fails_and_the_output_is_about_a_screen(real, diff):
    code, output = diff(real["base"], real["gathering"])
    assert (code, output.splitlines()[0]) == (0, "Worse on 2 slices of v5e:2x2.")
    code, output = diff(real["base"], real["gathering"], "--fail-over", "5%")
    assert code == 3
    assert "traffic between slices 0 B 256.0 MiB from 0 over the limit" in words(output)
    assert len(output.splitlines()) <= 32


def test_an_improvement_passes(real, judge):
    result = judge(real["gathering"], real["base"], "0")
    assert (result["verdict"], result["fails"]) == ("better", False)


@pytest.mark.parametrize(
    ("limit", "code"),
    [("5%", 3), ("5", 3), (" 5 % ", 3), ("0", 3), (".5%", 3), ("9.9", 3), ("10%", 0), ("100", 0)],
)
def test_the_limit_is_a_percentage(base, after, diff, limit, code):
    step_of(after)["expected_seconds"] *= 1.1
    assert diff(base, after, "--fail-over", limit)[0] == code


@pytest.mark.parametrize("limit", ["0.05", "-5%", "nan", "inf", "five", "", "5,5%", "5%%"])
def test_an_unclear_limit_is_refused(base, diff, limit):
    code, output = diff(base, base, f"--fail-over={limit}")
    assert code == 2
    assert ("Write 5% or 0.05%" if limit == "0.05" else "It takes a percentage") in output


def test_a_higher_peak_fails_alone(base, after, judge):
    after["peak_hbm_bytes"] *= 2
    assert regressed(judge(base, after)) == {(None, "hbm_bytes")}


def test_small_programs_are_not_judged(base, after, judge):
    small = min(base["programs"], key=lambda each: each["memory"]["total_bytes"])
    after["programs"].remove(small)
    after["programs"] += [scaled(small, 3, calls=1000), scaled(small, 2, name="jit_sqrt")]
    assert not judge(base, after, "0")["fails"]


def test_a_small_gather_beside_a_step_without_traffic_is_not_judged(base, after, judge):
    gather = scaled(step_of(base), 2**-18, name="jit_getitem")
    step_of(base)["collectives"] = step_of(after)["collectives"] = []
    after["programs"].append(gather)
    assert not judge(base, after, "0")["fails"]


def test_a_tiny_step_is_judged(base, after, judge):
    base["programs"] = [scaled(step_of(base), 2**-22)]
    after["programs"] = [scaled(step_of(after), 2**-21)]
    assert ("jit_step", "traffic_bytes") in regressed(judge(base, after))


@pytest.mark.parametrize(
    ("sizes_before", "sizes_after", "pairs"),
    [
        ([1, 1.1], [1.1, 1], {(1, 1), (1.1, 1.1)}),
        ([1, 2], [2, 4], {(1, 2), (2, 4)}),
        ([1, 8], [10, 1], {(1, 1), (8, 10)}),
        ([1, 4], [0.5, 1, 4], {(0, 0.5), (1, 1), (4, 4)}),
        ([1, 2, 4], [1, 4], {(1, 1), (2, 0), (4, 4)}),
        (range(1, 700), range(2, 701), {(1, 700)} | {(n, n) for n in range(2, 700)}),
    ],
)
def test_programs_of_one_name_are_paired_by_size(base, judge, sizes_before, sizes_after, pairs):
    step = step_of(base) | {"windows": []}
    reports = (
        base | {"programs": [scaled(step, size) for size in sizes]}
        for sizes in (sizes_before, sizes_after)
    )
    times = (each["figures"]["seconds"] for each in judge(*reports)["programs"])
    unit = step["expected_seconds"]
    assert {(round(t["before"] / unit, 3), round(t["after"] / unit, 3)) for t in times} == pairs


def test_no_pairing_has_a_larger_gain():
    random = np.random.default_rng(0)
    for rows, columns, _ in itertools.product(range(1, 6), range(1, 6), range(8)):
        gains = random.integers(-3, 9, (5, 5))
        gains[rows:], gains[:, columns:] = 0, 0
        pairs = pairing.best(range(rows), range(columns), gains.item)
        orders = [*itertools.permutations(range(5))]
        assert len({*pairs.values()}) == len(pairs)
        assert sum(map(gains.item, pairs.items())) == gains.clip(0)[range(5), orders].sum(1).max()


def test_a_lambda_that_gets_a_name_is_not_taken_for_a_new_lambda(base, after, judge):
    step = step_of(base)
    small = min(base["programs"], key=lambda each: each["memory"]["total_bytes"])
    base["programs"] = [step | {"name": "jit__lambda"}]
    after["programs"] = [small | {"name": "jit__lambda"}, scaled(step, 2)]
    assert ("jit_step", "seconds") in regressed(judge(base, after))


@pytest.mark.parametrize(("share", "fails"), [(0.5, False), (0.6, True)])
def test_a_step_that_is_split_is_judged_by_its_sum(base, after, judge, share, fails):
    step = step_of(base)
    base["programs"] = [step]
    after["programs"] = [scaled(step, share, name=name, calls=30) for name in ("jit_a", "jit_b")]
    result = judge(base, after | {"findings": []})
    assert result["totals"]["seconds"]["change"] == pytest.approx(2 * share - 1)
    assert result["fails"] == fails


@pytest.mark.parametrize(("share", "fails"), [(0.5, False), (0.4, True)])
def test_programs_that_are_merged_are_judged_by_their_sum(base, after, judge, share, fails):
    step = step_of(after)
    base["programs"] = [scaled(step, share, name=name) for name in ("jit_a", "jit_b")]
    assert judge(base, after | {"programs": [step], "findings": []})["fails"] == fails


@pytest.mark.parametrize(
    ("name", "before", "after", "fails"),
    [
        ("jit_step", [(1, 6)], [(1, 1), (1, 5)], False),
        ("jit_step", [(1, 2)], [(1, 1), (1, 1)], False),
        ("jit_step", [(1, 3)], [(1, 1), (1, 19)], False),
        ("jit_step", [(1, 1), (1, 2)], [(1, 20)], False),
        ("jit_step", [(1, 1), (1, 5)], [(1, 1), (1.2, 5)], True),
        ("jit_step", [(1, 6)], [(1, 1), (1.2, 5)], True),
        ("jit_step", [(1, 3), (2, 3)], [(1, 5), (2, 1)], False),
        ("jit_step", [(1, 5), (2, 1)], [(1, 3), (2, 3)], True),
        ("jit_step", [(1, 5), (2, 1)], [(1, 17), (2, 3)], False),
        ("jit_step", [(1, 6)], [(1, 6), (0.8, 6)], True),
        ("jit__lambda", [(1, 3)], [(1, 6), (0.8, 6)], True),
    ],
)
def test_a_step_may_be_compiled_several_times(base, judge, name, before, after, fails):
    step = step_of(base) | {"name": name}
    reports = (
        base | {"programs": [scaled(step, size, calls=calls) for size, calls in variants]}
        for variants in (before, after)
    )
    assert judge(*reports)["fails"] == fails


def test_another_variant_of_the_step_is_not_a_program_that_was_renamed(base, after, judge):
    step = step_of(base)
    base["programs"].append(scaled(step, 0.3, name="jit_evaluate"))
    step_of(after)["calls"] = 2
    after["programs"].append(step | {"calls": 1})
    assert not judge(base, after)["fails"]


def test_what_makes_the_weights_one_by_one_is_not_taken_for_the_step(base, after, judge):
    multiply = scaled(step_of(base), 0.1, name="jit_multiply", calls=4, flops=1)
    multiply["memory"]["argument_bytes"] //= 4
    for report in (base, after):
        step_of(report)["memory"]["output_bytes"] = 512
        report["programs"].append(multiply)
    step_of(after)["calls"] = 20
    assert judge(base, after)["verdict"] == "unchanged"


@pytest.mark.parametrize(("calls", "fails"), [(1, False), (3, True)])
def test_making_arrays_is_judged_only_in_the_loop(base, after, judge, calls, fails):
    maker = next(each for each in after["programs"] if each["calls"] == calls)
    assert maker["name"] == "jit__lambda"
    maker["expected_seconds"] *= 10
    assert judge(base, after)["fails"] == fails


def with_collectives(report, *payloads):
    report = copy.deepcopy(report)
    like = step_of(report)["collectives"][0] | {"crosses_slices": True}
    step_of(report)["collectives"] = [like | {"kind": k, "bytes": size} for k, size in payloads]
    return report


def test_an_all_reduce_is_as_much_traffic_as_its_two_halves(base, judge):
    gather, scatter = ("all-gather", WEIGHT_BYTES), ("reduce-scatter", WEIGHT_BYTES)
    whole = with_collectives(base, ("all-reduce", WEIGHT_BYTES))
    step = judge(whole, with_collectives(base, gather, scatter))["programs"][0]
    assert {each["change"] for each in step["figures"].values()} == {0}
    assert step["traffic_by_kind"]["all-reduce"]["before"] == WEIGHT_BYTES
    assert judge(with_collectives(base, scatter), whole)["fails"]


@pytest.mark.parametrize(("size", "fails"), [(4, False), (1 << 20, True)])
def test_the_sum_of_one_more_scalar_is_no_regression(base, judge, size, fails):
    result = judge(with_collectives(base), with_collectives(base, ("all-reduce", size)))
    assert (result["fails"], bool(result["notes"])) == (fails, not fails)


def test_an_output_that_no_line_makes_is_named(base, after, diff):
    memory = step_of(after)["memory"]
    output = {"kind": "output", "name": "result[2] of jit_step", "source": ""}
    memory["largest"].append(memory["largest"][0] | output)
    memory["total_bytes"] += memory["largest"][0]["bytes"]
    assert "HBM result[2] output" in words(diff(base, after)[1])


def test_more_calls_for_as_many_steps_fail(base, after, judge):
    step = step_of(base)
    base["programs"].append(scaled(step, 0.2, name="jit_evaluate", calls=1))
    after["programs"].append(scaled(step, 0.2, name="jit_evaluate", calls=3))
    assert (None, "seconds") in regressed(judge(base, after))
    assert not judge(after, base)["fails"]


def test_removing_the_costlier_of_two_repeated_programs_passes(base, after, judge):
    base["programs"].append(scaled(step_of(base), 2, name="jit_debug"))
    assert judge(base, after)["verdict"] == "better"


def test_lines_that_look_alike_are_told_apart_after_they_move(base, after, judge):
    def place(report, folder, seconds):
        line = {"scope": "", "op": "dot", "breakdown": {"products": 1}}
        step_of(report)["time_by_line"] = [
            line | {"source": f"{folder}/model.py:{n}", "seconds": s} for n, s in seconds.items()
        ]
        step_of(report)["expected_seconds"] = sum(seconds.values())

    place(base, "/a", {10: 1, 11: 1, 12: 1, 30: 2})
    place(after, "/b", {11: 1, 12: 2, 13: 1, 37: 2})
    (line,) = judge(base, after)["programs"][0]["lines"]
    assert (line["before"], line["after"], line["growth"]) == (
        "/a/model.py:11",
        "/b/model.py:12",
        1,
    )


def test_a_line_keeps_its_identity_when_all_of_its_arrays_grow(base, after, judge):
    step = step_of(after)
    step["expected_seconds"] *= 4
    for each in (*step["time_by_line"], *step["collectives"], *step["memory"]["largest"]):
        each |= {key: 4 * each[key] for key in ("seconds", "bytes") if key in each}
        each |= {"shape": [7], "source": each["source"].replace(":", ":1")}
    lines = judge(base, after)["programs"][0]["lines"]
    assert lines
    assert all(each["after"] == each["before"].replace(":", ":1") for each in lines)


def finding(code, message, subject, source):
    return {"code": code, "message": message, "subject": subject, "source": source, "bytes": 1}


def replicated(array, name, source):
    return finding("replicated-array", f"{array} {name} is replicated on all 8", array, source)


def padded(array, name, source):
    message = (
        "Tile padding wastes 1.0 GiB in jit_step (6.4% of HBM), most of all in the argument "
        f"{array} {name}, which takes 8 times its size."
    )
    return finding("padding", message, array, source)


def reshard(program, array, source):
    return finding("large-reshard", f"{program} gathers {array} (1.0 GiB) onto", source, source)


def read(array, source):
    return finding("multi-host-read", f"{array} (256 B) is read in one process.", source, source)


def recompiled(name, source):
    return finding("recompile", f"{name} was compiled 10 times.", f"{name} at {source}", source)


def group(text, size, source):
    message = f"The sharding group at {source} {text}. So {size} will be resharded."
    return finding("sharding-group", message, message, source)


def by_subject(code, subject, source):
    return finding(code, "", subject.format(source), source)


# A line of one checkout, and two of another: one that is further down, and the same one.
A, B, C = "/a/model.py:10", "/b c/model.py:25", "/b c/model.py:10"


@pytest.mark.parametrize(
    ("old", "same", "other"),
    [
        (
            replicated("f32[8]", "w of jit_step", A),
            replicated("f32[16]", "w of jit_step", B),
            replicated("f32[4]", "v of jit_step", C),
        ),
        (
            replicated("f32[8]", "result of jit_step", A),
            replicated("f32[8]", "", B),
            replicated("f32[4]", "result of jit_f", C),
        ),
        (padded("f32[8,3]", "x", A), padded("f32[16,3]", "x", B), padded("s32[8,1]", "labels", B)),
        (
            reshard("jit_step", "f32[8]", A),
            reshard("jit_step", "f32[8]", B),
            reshard("jit_f", "f32[8]", B),
        ),
        (read("f32[64]", A), read("f32[128]", B), read("s32[2,2]", "/b c/model.py:30")),
        (recompiled("step", A), recompiled("step", B), recompiled("g", C)),
        (recompiled("f", A), recompiled("renamed", B), recompiled("<lambda>", C)),
        (group("ties", "2.0 KiB", A), group("ties", "1.0 MiB", B), group("merges", "2.0 KiB", C)),
        (
            by_subject("not-donated", "w of jit_step", A),
            by_subject("not-donated", "w of jit_step", B),
            by_subject("not-donated", "x of jit_step", C),
        ),
        (
            by_subject("memory-tight", "jit_step", A),
            by_subject("memory-tight", "The run", B),
            by_subject("slow-link", "jit_step", C),
        ),
        (
            by_subject("vmem-tight", "gmm {}", A),
            by_subject("vmem-tight", "gmm {}", B),
            by_subject("vmem-tight", "splash {}", B),
        ),
        (
            by_subject("tpu-unsupported", "int64 {}", A),
            by_subject("tpu-unsupported", "int64 {}", B),
            by_subject("tpu-unsupported", "fft {}", C),
        ),
        (
            by_subject("of-a-later-release", "x", A),
            by_subject("of-a-later-release", "x", B),
            by_subject("of-a-later-release", "y", C),
        ),
    ],
    ids=lambda each: each["subject"][:12],
)
def test_a_finding_stays_accepted_and_accepts_no_other(base, judge, old, same, other):
    def new_among(*found):
        return judge(base | {"findings": [old]}, base | {"findings": found})["findings"]["new"]

    assert new_among(same) == []
    assert new_among(other) == [other]
    assert new_among(other, same) == [other]


@pytest.mark.parametrize(("other_type", "shape"), [("f32[8]", [8]), ("f32[16]", [16])])
def test_a_mended_replicated_array_accepts_no_other(base, judge, other_type, shape):
    def report(whole, array):
        memory = (step := copy.deepcopy(step_of(base)))["memory"]
        memory["largest"] = [
            memory["largest"][0]
            | {"kind": "argument", "name": name, "dtype": "f32", "shape": dims}
            | {"sharding": "replicated on all 8 devices" if name == whole else "split 8 over 8"}
            for name, dims in (("w", [8]), ("v", shape))
        ]
        return base | {
            "programs": [step],
            "findings": [replicated(array, "", A if whole == "w" else C)],
        }

    found = judge(report("w", "f32[8]"), report("v", other_type))["findings"]
    assert (len(found["new"]), len(found["gone"])) == (1, 1)


def test_a_second_finding_of_a_kind_is_new(base, judge):
    first, second = read("f32[64]", A), read("f32[64]", "/a/model.py:4")
    result = judge(base | {"findings": [first]}, base | {"findings": [second, first]})
    assert (result["findings"]["new"], result["fails"]) == ([second], True)


@pytest.mark.parametrize(
    ("code", "of_run", "of_step"),
    [
        ("failed", {"outcome": "failed", "error": "KeyError: 1"}, {}),
        ("failed", {"outcome": "failed", "programs": []}, {}),
        ("out-of-memory", {"outcome": "failed", "out_of_memory": "jit_step needs more"}, {}),
        ("out-of-memory", {"out_of_memory": "jit_step needs more"}, {}),
        ("too-big", {}, {"fits": False}),
        ("too-big", {"hbm_limit_bytes": None, "peak_hbm_bytes": 1 << 40}, {}),
        ("left-out", {"left_out": ["jit_step"], "programs": []}, {}),
        ("missing-step", {"programs": []}, {}),
        ("missing-step", {}, {"calls": 0}),
        ("unpriced", {}, {"unknown_loops": ["train.py:3"]}),
        ("unpriced", {}, {"unpriced": [{"what": "a call", "source": "", "is_assumption": False}]}),
    ],
)
def test_a_run_that_did_less_is_no_improvement(base, judge, diff, code, of_run, of_step):
    cheaper = [scaled(step_of(base), 0.5, **of_step)]
    after = base | {"programs": cheaper, "peak_hbm_bytes": 1, "findings": []} | of_run
    result = judge(base, after)
    assert ([each["code"] for each in result["problems"]], result["fails"]) == ([code], True)
    assert diff(base, after)[1].startswith("The change ")


def test_mending_a_failed_baseline_passes(base, judge):
    result = judge(base | {"outcome": "failed", "peak_hbm_bytes": 1, "programs": []}, base)
    assert not result["fails"]
    assert "The baseline's run failed" in result["notes"][0]


def test_a_report_of_the_first_release_is_compared_but_not_its_times(real, judge, diff):
    for reports in ((OLD_REPORT, real["moved"]), (real["moved"], OLD_REPORT)):
        result = judge(*reports)
        assert (result["verdict"], result["fails"]) == ("not-worse", False)
        assert "seconds" not in result["programs"][0]["figures"]
        assert "times are not compared" in words(diff(*reports)[1])
    assert ("jit_update", "traffic_bytes") in regressed(judge(OLD_REPORT, real["gathering"]))


def test_more_arithmetic_than_in_an_old_report_fails(after, judge):
    step_of(after)["flops"] *= 2
    assert regressed(judge(OLD_REPORT, after)) == {("jit_step", "flops")}


def test_two_old_reports_are_compared_by_their_own_times(judge):
    slower = json.loads(OLD_REPORT.read_text())
    step_of(slower)["step_seconds"] = [2 * each for each in step_of(slower)["step_seconds"]]
    assert regressed(judge(OLD_REPORT, slower)) == {("jit_step", "seconds")}


NAMES = [
    "a|b\\|c",
    "`x` ``y``",
    "<img src=x>&amp;",
    "@team #1 :+1:",
    "[a](http://example.com) **b**",
    "one\n\n# two\r\x1b[2J\u202e\ud800",
]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_names_stay_text(base, after, diff, name):
    step = step_of(after)
    step |= {"name": name, "source": name, "expected_seconds": 9}
    step["collectives"][0] |= {"source": name, "axes": [name], "kind": name, "count": 9}
    after |= {"findings": [finding(name, name, name, name)], "left_out": [name]}
    after |= {"outcome": "failed", "error": name}
    assert all(map(str.isprintable, diff(base, after, "--fail-over", "5")[1].split("\n")))

    output = diff(base, after, "--fail-over", "5", "--format", "markdown")[1]
    blocks = MarkdownIt().enable("table").parse(output)
    inline = [child for block in blocks for child in block.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert [each.type for each in blocks].count("heading_open") == 1
    prose = "".join(each.content for each in inline if each.type == "text")
    assert not re.search(r"[|`<@#\[\\]|two", prose)
    shown = "one # two ?[2J??" if "\n" in name else name
    assert [each.content for each in inline if each.type == "code_inline"].count(shown) >= 6


def test_a_change_to_everything_is_still_about_a_screen(base, diff):
    steps = [scaled(step_of(base), 1 + i, name=f"jit_{'f' * 500}{i}") for i in range(40)]
    found = [finding("padding", "word " * 1000, str(i), A) for i in range(40)]
    worse = base | {"programs": [scaled(each, 2) for each in steps], "findings": found}
    lines = diff(base | {"programs": steps}, worse, "--fail-over", "5")[1].splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is not a report: it is empty"),
        (b"\x89PNG\xff", "is not a report: it is not JSON"),
        (b'{"version": 1, "programs": [', "is cut short"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (1 << 20) + b"{}", "too large"),
        (b"[]", "is not a pocketpod report"),
        (b'{"version": "2.0.0"}', "is not a pocketpod report"),
        (b'{"version": 2}', "has version 2, and this pocketpod reads reports up to version 1"),
        (b'{"version": 1, "candidates": []}', "is a plan"),
    ],
    ids=lambda each: each[:20],
)
def test_a_file_that_is_no_report_is_refused(base, diff, tmp_path, monkeypatch, content, complaint):
    monkeypatch.setattr(reading, "_MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "file").write_bytes(content)
    code, output = diff(base, tmp_path / "file")
    assert code == 2
    assert output.startswith(f"pocketpod: {tmp_path / 'file'} ")
    assert complaint in output


def test_a_path_without_a_report_is_refused_with_the_way_out(real, diff, tmp_path):
    shutil.copytree(real["base"], tmp_path / "plan/first")
    (tmp_path / "plan/plan.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    for path, complaint in {
        tmp_path / "gone": "does not exist",
        tmp_path / "empty": "has no report.json",
        tmp_path / "plan": f"one of its candidates, such as {tmp_path / 'plan/first'}",
        real["base"] / "report.html": "Give the report.json beside it",
        real["base"] / "report.json/x": "cannot be read: Not a directory",
        "": "path is empty",
    }.items():
        code, output = diff(path, real["base"])
        assert code == 2
        assert complaint in output


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"outcome": "unfinished"}, "is the report of an unfinished run"),
        ({"topology": "v5e:4x4"}, "2 slices of v5e:2x2 before, and 2 slices of v5e:4x4 after"),
        ({"slices": 1}, "2 slices of v5e:2x2 before, and v5e:2x2 after"),
        ({"peak_hbm_bytes": float("nan")}, "peak_hbm_bytes is out of range"),
        ({"programs": [{"memory": 1}]}, "programs[0].memory is not an object"),
    ],
)
def test_a_report_that_cannot_be_compared_is_refused(base, diff, keys, complaint):
    code, output = diff(base, base | keys)
    assert code == 2
    assert complaint in output


def test_no_wrong_type_in_a_report_gives_a_traceback(base, after, diff):
    def slots(data):
        for key in [*data] if isinstance(data, dict) else range(min(len(data), 1)):
            yield data, key
            if isinstance(data[key], dict | list):
                yield from slots(data[key])

    for report in (base, after):
        report["programs"] = [step_of(report) | {"windows": []}]
    codes = set()
    for data, key in [*slots(after)]:
        kept = data[key]
        for wrong in (None, 1e29, [[]]):
            data[key] = wrong
            codes.add(diff(base, after, "--fail-over", "5")[0])
        data[key] = kept
    assert codes == {0, 2, 3}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_has_saved_is_read(base, judge, tmp_path, encoding):
    (tmp_path / "saved").write_text(json.dumps(base, indent=2), encoding, newline="\r\n")
    assert judge(base, tmp_path / "saved")["verdict"] == "unchanged"


def test_reports_from_two_releases_are_compared_with_a_note(diff, base, after):
    assert base["pocketpod"] == pocketpod.__version__
    assert "estimates may differ" not in diff(base, after)[1]
    code, output = diff(base, after | {"pocketpod": "9.9"})
    assert (code, f"pocketpod {pocketpod.__version__} and 9.9, whose" in output) == (0, True)


@pytest.mark.parametrize(
    ("calls", "fails"),
    [
        ({"update": 10, "gradient": 10, "evaluate": 40}, False),
        ({"update": 10, "gradient": 10, "evaluate": 100}, False),
        ({"update": 4, "gradient": 4, "evaluate": 40, "initialize": 1}, False),
        ({"update": 4, "gradient": 16, "evaluate": 40}, True),
        ({"update": 2, "gradient": 2, "evaluate": 80}, True),
        ({"evaluate": 40}, True),
    ],
    ids=["steps", "steps and evaluations", "an init", "accumulation", "evaluations", "no step"],
)
def test_steps_are_counted_by_the_program_that_updates_the_state(base, judge, calls, fails):
    def report(calls):
        shares = {"update": 1, "gradient": 0.5, "evaluate": 0, "initialize": 0}
        programs = []
        for name, count in calls.items():
            programs.append(each := scaled(step_of(base), 1, name=f"jit_{name}", calls=count))
            each["memory"]["output_bytes"] *= shares[name]
        return base | {"programs": programs, "findings": []}

    before = report({"update": 4, "gradient": 4, "evaluate": 40})
    assert judge(before, report(calls))["fails"] == fails


def test_two_runs_that_never_used_the_pod_do_not_pass(base, judge):
    empty = base | {"programs": [], "findings": [], "peak_hbm_bytes": 0}
    assert [each["code"] for each in judge(empty, empty)["problems"]] == ["nothing-ran"]
