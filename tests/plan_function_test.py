"""`pocketpod.plan` ranks what `pocketpod.analyze` says of each candidate."""

import html.parser
import itertools
import json
import re
import sys
import urllib.parse

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import mesh_utils
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pocketpod
from tests import support

WIDTH = 8192


def layer(mesh, rows, spec=P("data"), width=WIDTH):
    x = jax.ShapeDtypeStruct((rows, width), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    w = jax.ShapeDtypeStruct((width, width), jnp.bfloat16, sharding=NamedSharding(mesh, P()))
    return jax.jit(lambda w, x: jnp.tanh(x @ w)).lower(w, x)


def build(devices, batch=1, **_):
    """Each device takes `batch` times 65,536 rows, which is 1 GiB in and 1 GiB out."""
    return layer(Mesh(np.array(devices), ("data",)), batch * len(devices) << 16)


def devices_of(name, slices=1):
    return get_topology_desc(name, "pocketpod", num_slices=slices).devices


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


PRICES = {"v5e": 1.2, "v6e": 9.0, "tpu7x": 40.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plan")


@pytest.fixture(scope="module")
def ranked(folder):
    return pocketpod.plan(
        build,
        ["v5e-4..8", "v6e-8", "tpu7x:2x2x1"],
        {"batch": [1, 12]},
        slices=[1, 2],
        work="batch*devices*65536",
        price=PRICES,
        report=folder,
    )


def test_each_figure_follows_from_the_candidates_own_analysis(ranked):
    assert len(ranked) == 16
    for each in ranked:
        devices = devices_of(each.topology, each.slices)
        analysis = pocketpod.analyze(build(devices, **each.values))
        assert each.outcome == ("fits" if analysis.fits else "too-big")
        assert each.peak_hbm_bytes == analysis.memory.total_bytes
        if not analysis.fits:
            assert (each.work_per_second, each.expected_seconds) == (None, None)
            assert "needs 24.1 GiB of 15.7 GiB" in each.cause
            continue
        chips = len({(getattr(d, "slice_index", 0), *d.coords) for d in devices})
        rate = each.values["batch"] * len(devices) * 65536 / analysis.expected_seconds
        price = PRICES[re.split("[-:]", each.topology)[0]]
        assert each.expected_seconds == analysis.expected_seconds
        assert each.flops_utilization == analysis.flops_utilization
        assert each.work_per_second == pytest.approx(rate)
        assert each.work_per_chip_hour == pytest.approx(rate * 3600 / chips)
        assert each.cost_per_hour == pytest.approx(price * chips)
        assert each.cost_per_work == pytest.approx(price * chips / 3600 / rate)


def test_the_fastest_comes_first_and_what_does_not_fit_last(ranked):
    rates = [each.work_per_second for each in ranked]
    assert rates == [*sorted(filter(None, rates), reverse=True), *[None] * 4]
    assert ranked.best is ranked[0]


def test_a_candidate_is_marked_unless_another_is_as_good_in_both_and_better_in_one(ranked):
    scores = [(each.work_per_second, -each.cost_per_work) for each in ranked[:12]]
    unbeaten = [
        not any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in scores)
        for own in scores
    ]
    assert [each.is_efficient for each in ranked] == [*unbeaten, *[False] * 4]
    assert 1 < sum(unbeaten) < 12


def test_the_table_says_which_rows_are_closer_than_the_models_error(ranked):
    rows = [line.split() for line in repr(ranked).splitlines()[2:14]]
    gaps = [a.work_per_second / b.work_per_second for a, b in itertools.pairwise(ranked[:12])]
    assert ["~" in row[1] for row in rows[1:]] == [gap < 1.22 for gap in gaps]
    assert {gap < 1.22 for gap in gaps} == {True, False}
    assert "closer to the winner than the model's error of 22%" in repr(ranked)
    assert "closer" not in repr(pocketpod.plan(build, "v5e-4,v5e-16", work="devices"))


def test_the_page_plots_speed_against_cost_and_links_each_report(ranked, folder):
    page = Page((folder / "plan.html").read_text())
    dots = page.all("circle")[::-1]
    xs, ys = ([float(dot[key].rstrip("%")) for dot in dots] for key in ("cx", "cy"))
    assert np.corrcoef(xs, np.log([each.cost_per_work for each in ranked[:12]]))[0, 1] > 0.9999
    assert np.corrcoef(ys, np.log([each.work_per_second for each in ranked[:12]]))[0, 1] < -0.9999
    links = {urllib.parse.unquote(each["href"]) for each in page.all("a")}
    assert links == {f"{each.report}/report.html" for each in ranked}
    for each in ranked:
        report = json.loads((folder / each.report / "report.json").read_text())
        assert report["programs"][0]["memory"]["total_bytes"] == each.peak_hbm_bytes
        assert (folder / each.report / "report.html").is_file()
    assert json.loads((folder / "plan.json").read_text()) == json.loads(
        json.dumps(ranked.to_dict())
    )


def test_a_notebook_shows_a_table_in_which_values_and_errors_stay_text():
    def named(devices, name):
        return build(devices) if name == "<b>fine</b>" else {}[name]

    result = pocketpod.plan(named, "v5e-4", {"name": ["<script>x</script>", "<b>fine</b>"]})
    page = Page(result._repr_html_())
    assert (len(page.all("tr")), page.all("b"), page.all("script")) == (3, [], [])
    assert "<b>fine</b>" in page.text
    assert "KeyError: '<script>x</script>'" in page.text


def test_the_largest_batch_is_the_last_that_an_analysis_finds_room_for():
    calls = []

    def counted(devices, batch):
        calls.append(batch)
        return build(devices, batch)

    result = pocketpod.plan(counted, "v5e-4,v5p-8", largest={"batch": range(1, 1000)}, work="batch")
    assert len(calls) <= 8
    for each in result:
        devices, batch = devices_of(each.topology), each.values["batch"]
        assert [pocketpod.analyze(build(devices, n)).fits for n in (batch, batch + 1)] == [1, 0]
        assert (each.tried[batch], each.tried[batch + 1]) == ("fits", "too-big")


def test_a_search_says_what_has_ended_it_if_that_was_not_memory():
    def limited(devices, batch, most):
        assert batch <= most, "too many"
        return build(devices, batch)

    result = pocketpod.plan(limited, "v5p-8", {"most": [3, 99]}, largest={"batch": range(1, 9)})
    notes = " ".join(result.to_dict()["notes"])
    assert [each.values for each in result] == [{"most": 3, "batch": 3}, {"most": 99, "batch": 8}]
    assert "In row 1, batch=4 has failed with: AssertionError: too many" in notes
    assert "In row 2, batch is at the end of its range" in notes
    assert "The work does not count batch" in notes


def test_whatever_goes_wrong_with_a_candidate_is_a_row_with_its_cause():
    ways = {
        "fine": build,
        "raises": lambda _: 1 / 0,
        "compiles": lambda devices: build(devices, 100).compile(),
        "exits": lambda _: sys.exit("bad flag"),
        "returns nothing": lambda _: None,
        "ignores its devices": lambda _: build(jax.devices()),
        "takes one device": lambda devices: build(devices[:1]),
    }
    result = pocketpod.plan(lambda devices, way: ways[way](devices), "v5e-4", {"way": [*ways]})
    rows = {each.values["way"]: each for each in result}
    assert [each.outcome for each in result] == ["fits", "fits", "too-big", *["failed"] * 4]
    assert re.fullmatch(
        r"ZeroDivisionError: .* \(at .*plan_function_test.py:\d+\)", rows["raises"].cause
    )
    assert "needs about 200" in rows["compiles"].cause
    assert "got a NoneType" in rows["returns nothing"].cause
    assert "is for v5e:2x4, and not for v5e:2x2" in rows["ignores its devices"].cause
    assert rows["takes one device"].caveats == ["the step uses only a part of the pod"]


def test_a_step_whose_time_is_partly_unknown_says_so():
    def looping(devices):
        x = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=NamedSharding(Mesh(devices, "x"), P()))
        return jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] < 9, jnp.exp, x)).lower(x)

    assert "a loop of unknown length" in repr(pocketpod.plan(looping, "v5e-4"))


@pytest.mark.parametrize(("name", "slices"), [("v5p:4x4x4", 1), ("v5e-64", 1), ("v5p:2x2x4", 2)])
def test_the_meshes_are_those_that_jax_can_form(name, slices):
    devices, given = devices_of(name, slices), {}

    def record(_, mesh):
        given[tuple(mesh.shape.values())] = mesh.device_ids.tolist()
        return layer(mesh, 4096, P("data", "model"), width=256)

    result = pocketpod.plan(record, name, slices=slices, mesh_axes=("data", "model"))
    expected, size = {}, len(devices) // slices
    for model in (n for n in range(1, size + 1) if size % n == 0):
        try:
            grid = (
                mesh_utils.create_hybrid_device_mesh((size // model, model), (slices, 1), devices)
                if slices > 1
                else mesh_utils.create_device_mesh((size // model, model), devices)
            )
        except NotImplementedError:
            continue
        expected[grid.shape] = Mesh(grid, ("data", "model")).device_ids.tolist()
    assert given == expected
    assert len(expected) > 1
    assert {tuple(each.values["mesh"].values()) for each in result} == expected.keys()


def test_splitting_the_torus_gives_every_shape_of_mesh():
    options = {"mesh_axes": ["a", "b", "c"], "allow_split_physical_axes": True}
    result = pocketpod.plan(lambda _, mesh: None, "v5e-64", **options)
    assert len(result) == sum(a * b * c == 64 for a, b, c in itertools.product(range(65), repeat=3))


def test_ctrl_c_keeps_what_is_done(capsys):
    def interrupted(devices, n):
        if n == 3:
            raise KeyboardInterrupt
        return build(devices)

    result = pocketpod.plan(interrupted, "v5e-4", {"n": range(1, 6)})
    assert ([each.values["n"] for each in result], result.unfinished) == ([1, 2], 3)
    assert "interrupted, with 3 more to go" in repr(result)
    assert "In rows 1 and 2, the step costs exactly the same" in repr(result)
    assert "interrupted" in capsys.readouterr().err


def test_any_value_reaches_the_function_and_becomes_json():
    values = [jax.checkpoint_policies.nothing_saveable, np.int64(3), float("nan"), (1, None)]
    given = []
    result = pocketpod.plan(lambda _, x: given.append(x), "v5e-4", {"x": values})
    assert all(a is b for a, b in zip(given, values, strict=True))
    rows = json.loads(json.dumps(result.to_dict(), allow_nan=False))["candidates"]
    assert [row["values"]["x"] for row in rows] == ["nothing_saveable", 3, "nan", [1, None]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {}}, "missing a required argument: 'batch'"),
        ({"vary": {"batch": [1], "tp": [1]}}, "unexpected keyword argument 'tp'"),
        ({"vary": {"batch": []}}, "batch has no values"),
        ({"vary": {"batch": range(10**12)}}, "at most 10,000 candidates"),
        ({"largest": {"batch": range(1, 9)}}, "cannot be both varied and made the largest"),
        ({"vary": {}, "largest": {"batch": [0.5, 1]}}, "whole numbers"),
        ({"vary": {}, "largest": {"batch": (1, 64)}}, "Give a range, or a list"),
        ({"vary": [{"batch": 8}, {"batch": 16}]}, "vary takes a dict"),
        ({"vary": {}, "largest": ("batch", range(4, 64))}, "largest takes a dict"),
        ({"vary": {}, "largest": "batch"}, "largest takes a dict"),
        ({"mesh_axes": {"data": 2, "model": 2}}, "only the axes' names"),
        ({"topologies": []}, "at least one topology"),
        ({"topologies": "v5e:3x3"}, "Did you mean 'v5e:4x4'"),
        ({"slices": 0}, "one slice or more"),
        ({"slices": 10**6}, "65,536"),
        ({"work": "bacth*2"}, "has the factor 'bacth'"),
        ({"price": {"v6e": 2}}, "no price for v5e"),
        ({"mesh_axes": ("x", "y")}, "unexpected keyword argument 'mesh'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_built(arguments, message):
    def never(devices, batch):
        pytest.fail("It was called.")

    with pytest.raises(pocketpod.SettingError, match=message):
        pocketpod.plan(never, **{"topologies": "v5e-4", "vary": {"batch": [1]}} | arguments)


def test_a_plan_overwrites_no_file_of_the_users(tmp_path):
    (tmp_path / "plan.json").write_text('{"mine": 1}')
    with pytest.raises(pocketpod.SettingError, match="is not pocketpod's"):
        pocketpod.plan(build, "v5e-4", report=tmp_path)
    assert [*tmp_path.iterdir()] == [tmp_path / "plan.json"]


def test_it_needs_no_pod_and_leaves_jax_on_the_cpu():
    code = """
        import jax, pocketpod

        def build(devices):
            rows = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
            x = jax.ShapeDtypeStruct([512], "float32", sharding=rows)
            return jax.jit(jax.numpy.exp).lower(x)

        print(pocketpod.plan(build, ["v6e-256"]).best.topology, jax.default_backend())
    """
    assert support.output_of(code, JAX_PLATFORMS=None) == "v6e-256 cpu"
