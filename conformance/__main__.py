"""Runs JAX's tests on pocketpod and on the cpu backend, and fails on any new difference."""

import argparse
import concurrent.futures
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

from conformance import running, verdict
from conformance.verdict import Verdict

FILES = """pjit shard_map linalg api pmap shard_alike array aot memories layout multi_device
mesh_utils custom_partitioning colocated_python python_callback debugging_primitives jaxpr_effects
compilation_cache export ffi array_interoperability transfer_guard""".split()  # noqa: SIM905
TPU_FILES = ["lax", "lax_numpy", "linalg", "ann", "layout", "memories", "pjit", "shard_map"]
_NOT_FOR_TENSOR_CORES = ("interpret", "sparsecore")


def main() -> None:
    version = importlib.metadata.version("jax")
    parser = argparse.ArgumentParser("conformance", description=__doc__)
    parser.add_argument("tests", type=Path, help=f"tests/ in a checkout of jax-v{version}")
    parser.add_argument(
        "files",
        nargs="*",
        help="such as pjit, pjit_test.py or pallas/tpu_ops. pallas alone means its files for TPUs",
    )
    parser.add_argument(
        "--variant",
        choices=[name for name in running.VARIANTS if name != "cpu"],
        default="auto",
        help="fold: fold all that can be. tpu: pose as one, and run the tests that are for one",
    )
    parser.add_argument("--results", type=Path, help="keeps the logs, and reuses the cpu backend's")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    flags = parser.parse_intermixed_args()
    as_tpu = flags.variant == "tpu"
    files = flags.files or (TPU_FILES if as_tpu else FILES)
    if "pallas" in files:
        files = [*(name for name in files if name != "pallas"), *_pallas_files(flags.tests)]
    stems = [*dict.fromkeys(name.removesuffix(".py").removesuffix("_test") for name in files)]
    paths = {stem: flags.tests.expanduser().absolute() / f"{stem}_test.py" for stem in stems}
    if missing := [str(path) for path in paths.values() if not path.is_file()]:
        parser.error(f"there is no {missing[0]}")
    results = (flags.results or Path(tempfile.mkdtemp(prefix="conformance-"))).absolute() / version

    def compare(stem: str) -> Verdict:
        folder = results / Path(stem).parent
        ours = running.run(paths[stem], flags.variant, folder)
        cpus = None if as_tpu else running.run(paths[stem], "cpu", folder)
        return verdict.judge(ours, cpus, verdict.known_failures(stem, flags.variant))

    print(f"JAX {version}, variant {flags.variant}. The logs are in {results}.\n")
    print(
        "| File | Due | Passed | Known failures | Faults | Passed only here |\n" + "|---" * 6 + "|"
    )
    verdicts = {}
    with concurrent.futures.ThreadPoolExecutor(max(flags.jobs, 1)) as pool:
        for stem, each in zip(stems, pool.map(compare, stems), strict=True):
            verdicts[stem] = each
            cells = (stem, each.due, each.passed, len(each.known), len(each.faults), each.beyond)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    due, passed = (sum(getattr(v, name) for v in verdicts.values()) for name in ("due", "passed"))
    print(f"\n{passed:,} of {due:,} passed: {passed / max(due, 1):.2%}")
    for stem, each in verdicts.items():
        for name in each.mended:
            print(f"Passes, though it is listed as a known failure: {stem} {name}")
        for fault in each.faults:
            print(f"FAULT {stem} {' '.join(fault.split())}")
    sys.exit(any(each.faults for each in verdicts.values()))


def _pallas_files(tests: Path) -> list[str]:
    names = sorted(path.name for path in tests.expanduser().glob("pallas/tpu_*_test.py"))
    kept = (name for name in names if not any(word in name for word in _NOT_FOR_TENSOR_CORES))
    return [f"pallas/{name}" for name in kept] or ["pallas/tpu_pallas"]


if __name__ == "__main__":
    main()
