"""The runner of JAX's tests, on files that stand in for those."""

import textwrap

import pytest

from conformance import verdict
from tests import support

FILES = {
    "mixed": """
        import os, unittest, jax
        is_ours = jax.devices()[0].client.platform == "pocketpod"

        class Cases(unittest.TestCase):
            def test_a_crashes_here(self):
                if is_ours:
                    os._exit(0)
            def test_fails_here(self):
                self.assertFalse(is_ours, "it is ours")
            def test_fails_in_a_subtest_here(self):
                with self.subTest("first"):
                    self.assertFalse(is_ours)
            def test_fails_on_both(self):
                self.fail()
            def test_is_skipped_here(self):
                if is_ours:
                    self.skipTest("not here")
            def test_passes_only_here(self):
                self.assertTrue(is_ours)
            def test_passes(self):
                self.assertEqual(jax.numpy.add(1, 1), 2)
    """,
    "for_a_tpu": """
        import jax
        from jax._src import test_util as jtu

        class Cases(jtu.JaxTestCase):
            @jtu.run_on_devices("tpu")
            def test_passes(self):
                self.assertTrue(jtu.is_cloud_tpu() and jtu.is_device_tpu(5, "e"))
            @jtu.skip_on_devices("tpu")
            def test_is_skipped(self):
                self.fail()
            def test_fails(self):
                jax.numpy.linalg.eig(jax.numpy.eye(2))
    """,
    "empty": "",
    "good": "import jax\ndef test_has_eight_devices(): assert jax.device_count() == 8",
}


@pytest.fixture
def run(tmp_path):
    for name, code in FILES.items():
        (tmp_path / f"{name}_test.py").write_text(textwrap.dedent(code))
    command = ("-m", "conformance", tmp_path, "--results", tmp_path / "results")
    return lambda *files: support.python(*command, *files, JAX_PLATFORMS=None)


def test_a_new_failure_a_crash_and_an_empty_run_each_fail_it(run):
    result = run("mixed", "empty_test.py")
    faults = [
        line.split(": ")[0] for line in result.stdout.splitlines() if line.startswith("FAULT")
    ]
    assert (result.returncode, faults) == (
        1,
        [
            "FAULT mixed Cases.test_a_crashes_here crashed",
            "FAULT mixed Cases.test_fails_here failed",
            "FAULT mixed Cases.test_fails_in_a_subtest_here failed",
            "FAULT mixed Cases.test_is_skipped_here skipped",
            "FAULT empty No test passed on the cpu backend.",
        ],
    )
    assert "| mixed | 5 | 1 | 0 | 4 | 1 |" in result.stdout


def test_a_file_without_differences_passes(run):
    result = run("good", "--variant", "fold")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "1 of 1 passed: 100.00%")


def test_as_a_tpu_all_that_a_cloud_tpu_does_not_skip_is_due(run):
    result = run("for_a_tpu", "--variant", "tpu")
    assert (result.returncode, "| for_a_tpu | 2 | 1 | 0 | 1 | 0 |" in result.stdout) == (1, True)


def test_a_known_failure_is_excused_but_not_if_it_crashes():
    ours = {"a": ("failed", ""), "b": ("crashed", ""), "c": ("passed", "")}
    cpus = dict.fromkeys("abcd", ("passed", ""))
    judged = verdict.judge(ours, cpus, {"a", "b", "c"})
    assert (judged.known, judged.mended) == (["a"], ["c"])
    assert judged.faults == ["b crashed: ", "d did not run"]


def test_the_known_failures_go_by_file_and_variant(tmp_path):
    listing = tmp_path / "known.toml"
    listing.write_text("""cause = [
        {reason = "One.", tests = ["api A.test_a", "pjit B.test_b"]},
        {reason = "Two.", only = ["fold"], tests = ["api A.test_c"]},
    ]""")
    assert verdict.known_failures("api", "auto", listing) == {"A.test_a"}
    assert verdict.known_failures("api", "fold", listing) == {"A.test_a", "A.test_c"}
    assert verdict.known_failures("array", "auto")


def test_pallas_means_its_files_for_tensor_cores_without_tests_of_an_interpreter(tmp_path):
    code = """
        from jax._src.pallas import helper_of_the_checkout

        class TestOnTheChip:
            def test_it(self):
                assert not getattr(self, "INTERPRET", False)

        class TestInterpreted(TestOnTheChip):
            INTERPRET = True
    """
    files = {f"tests/pallas/{name}_test.py": "1 / 0" for name in ("gpu", "tpu_sparsecore")}
    files |= {"tests/pallas/tpu_a_test.py": code, "jax/_src/pallas/helper_of_the_checkout.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    arguments = tmp_path / "tests", "pallas", "--variant=tpu", "--results", tmp_path
    result = support.python("-m", "conformance", *arguments, JAX_PLATFORMS=None)
    assert result.returncode == 0, result.stdout
    assert "| pallas/tpu_a | 1 | 1 |" in result.stdout
