"""The marker `pocketpod`, in suites that are written as a user would."""

import os
import textwrap
from xml.etree import ElementTree

import pytest

from tests import support

CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--answer", default="none")

@pytest.fixture(scope="module")
def resource():
    yield 42
"""

SUITE = """
import os, warnings
import jax, numpy as np, pytest
import pocketpod

def everywhere():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    return jax.device_put(np.arange(64.0), jax.NamedSharding(mesh, jax.P("x")))

def test_before(resource):
    assert jax.default_backend() == "cpu"

@pytest.mark.parametrize("devices", [
    pytest.param(16, marks=pytest.mark.pocketpod("v5e:4x4")),
    pytest.param(8, marks=pytest.mark.pocketpod("v5p:2x2x1", slices=2, mode="fold", hbm="1MiB")),
])
def test_pods(devices, resource, tmp_path, request):
    limit = jax.devices()[0].memory_stats()["bytes_limit"]
    assert (jax.device_count(), limit == 2**20) == (devices, devices == 8)
    assert (resource, request.config.getoption("answer"), [*tmp_path.iterdir()]) == (42, "yes", [])

@pytest.mark.pocketpod("v5e:2x2", slices=2, hosts=2)
class TestOnHosts:
    def test_passes(self, shared_tmp_path):
        (shared_tmp_path / str(jax.process_index())).touch()
        assert everywhere().sum() == 2016
        assert sorted(os.listdir(shared_tmp_path)) == ["0", "1"]

    def test_fails_while_the_other_waits(self):
        print("said by", jax.process_index())
        assert [jax.process_index(), 5] == [0, 5]
        everywhere().sum().block_until_ready()

    def test_crashes(self):
        if jax.process_index() == 1:
            os.abort()

@pytest.mark.pocketpod("v5e:4x4")
class TestInOneProcess:
    def test_findings(self):
        pocketpod.testing.assert_no_findings()
        np.asarray(everywhere())
        pocketpod.testing.assert_no_findings()

    def test_skips(self):
        warnings.warn("mind this", DeprecationWarning)
        pytest.skip("not today")

    @pytest.mark.skipif(True, reason="never")
    def test_never(self): ...

    @pytest.mark.xfail(reason="known")
    def test_expected(self):
        assert False

    def test_lacks_a_fixture(self, nothing): ...

    def test_exits(self):
        os._exit(0)

@pytest.mark.pocketpod("v5x:4x4")
def test_misspelt(): ...

@pytest.mark.pocketpod("v5e:4x4", host=2)
def test_keyword(resource): ...
"""


def run_suite(folder, files, *arguments):
    """Runs a suite, and returns its output and each test's outcome and text."""
    for name, code in files.items():
        (folder / name).write_text(textwrap.dedent(code))
    options = ["--strict-markers", "--junitxml=results.xml", f"--rootdir={folder}", *arguments]
    result = support.python(
        "-m", "pytest", *options, cwd=folder, JAX_PLATFORMS="cpu", PYTEST_ADDOPTS=None
    )
    cases = {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        outcome = [f"{each.tag}: {each.get('message')}\n{each.text}" for each in case]
        cases[case.get("name")] = "".join(outcome) or "passed"
    return result, cases


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    files = {"conftest.py": CONFTEST, "test_a.py": SUITE, "test_b.py": "def test_after(): ..."}
    return run_suite(tmp_path_factory.mktemp("suite"), files, "--answer", "yes")


def test_one_suite_mixes_pods_hosts_and_plain_tests(mixed):
    result, cases = mixed
    passed = {name for name, outcome in cases.items() if outcome == "passed"}
    expected = {"test_before", "test_pods[16]", "test_pods[8]", "test_passes", "test_after"}
    assert passed == expected, result.stdout
    assert (len(cases), result.returncode) == (15, 1)


@pytest.mark.parametrize(
    ("test", "parts"),
    [
        (
            "test_fails_while_the_other_waits",
            ["failure: host 1: assert [1, 5] == [0, 5]", "index 0"],
        ),
        ("test_crashes", ["failure: ", "host 1 died of signal 6", "in test_crashes"]),
        ("test_findings", ["failure: AssertionError: The run has 1 finding", "multi-host-read"]),
        ("test_skips", ["skipped: not today"]),
        ("test_never", ["skipped: never"]),
        ("test_expected", ["skipped: known"]),
        ("test_lacks_a_fixture", ["error: ", "fixture 'nothing' not found"]),
        ("test_exits", ["failure: ", "host 0 exited with code 0 before the test had ended"]),
        ("test_misspelt", ["failure: ", "Did you mean 'v5e:4x4'?"]),
        ("test_keyword", ["failure: ", "pytest.mark.pocketpod(topology, slices=, hosts="]),
    ],
)
def test_each_outcome_comes_through_with_its_cause(mixed, test, parts):
    for part in parts:
        assert part in mixed[1][test]


def test_output_and_warnings_come_through(mixed):
    assert "Captured stdout call (host 1)" in mixed[0].stdout
    assert "said by 1" in mixed[0].stdout
    assert "DeprecationWarning: mind this" in mixed[0].stdout


def test_under_xdist_the_closest_marker_wins_over_a_modules_and_a_conftests(tmp_path, monkeypatch):
    suite = """
        import jax, pytest
        pytestmark = pytest.mark.pocketpod("v5e:2x2", slices=3)

        def test_module():
            assert jax.device_count() == 12

        @pytest.mark.xdist_group("g")
        @pytest.mark.pocketpod(slices=1)
        def test_own():
            assert jax.device_count() == 0

        def test_deselected(): ...
    """
    monkeypatch.setenv("POCKETPOD_REPORT", str(tmp_path / "reports"))
    files = {"conftest.py": "import pocketpod; pocketpod.configure('v5e-8')", "test_a.py": suite}
    result, cases = run_suite(tmp_path, files, "-n2", "--dist=loadgroup", "-k", "not deselected")
    assert cases.pop("test_module") == "passed", result.stdout
    assert [outcome.splitlines()[0] for outcome in cases.values()] == ["failure: assert 4 == 0"]
    assert "test_a.py-test_module" in os.listdir(tmp_path / "reports")


def test_a_suite_without_the_marker_loads_nothing(tmp_path):
    suite = """
        import sys

        def test_modules():
            loaded = {"jax", "numpy", "pocketpod._native", "pocketpod.pytest_plugin.delegation"}
            assert "pocketpod.pytest_plugin" in sys.modules
            assert not loaded & sys.modules.keys()
    """
    result, cases = run_suite(tmp_path, {"test_a.py": suite})
    assert cases == {"test_modules": "passed"}, result.stdout
