"""Estimates the steps of MaxText's published recipes, to which nothing is fitted."""

import dataclasses
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import maxtext_job
from pocketpod.analysis import summary
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.memory import usage
from pocketpod.analysis.summary import Summary

_DATA = Path(__file__).parents[1] / "tests" / "data" / "maxtext_recipes.jsonl"
# MaxText looks for a cloud, so it gets a network that has nothing but loopback.
OFFLINE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    topology: str
    slices: int
    seconds: float
    """The step time that was measured on the pod."""
    options: dict[str, str]
    flags: str
    source: str


@dataclasses.dataclass(frozen=True)
class Result:
    recipe: Recipe
    analysis: Summary
    cpu_seconds: float
    """The time that the analysis of memory, time and findings took, given the partitioned view."""

    @property
    def error(self) -> float:
        return self.analysis.expected_seconds / self.recipe.seconds - 1

    @property
    def is_in_range(self) -> bool:
        low, high = self.analysis.step_seconds
        return low <= self.recipe.seconds <= high


def published() -> list[Recipe]:
    return [Recipe(**json.loads(line)) for line in _DATA.read_text().splitlines()]


def results(views: Path, chosen: Sequence[Recipe] | None = None) -> Iterator[Result]:
    """Analyses each recipe's step. A dry run first saves it in `views`, unless it is there."""
    for recipe in chosen or published():
        view = views.absolute() / f"{recipe.name}.pkl"
        if not view.exists():
            _save_step(recipe, view)
        estimate, devices, pod, limit, line = pickle.loads(view.read_bytes())
        start = time.process_time()
        memory, _, again = usage.estimate(
            estimate.view, len(devices), usage.Capacity.of(pod, limit)
        )
        estimate = dataclasses.replace(estimate, device_memory=memory, recomputed=again)
        analysis = summary.analyze(AnalysisContext(estimate, devices, pod, limit, line))
        yield Result(recipe, analysis, time.process_time() - start)


def _save_step(recipe: Recipe, view: Path) -> None:
    print(f"Tracing {recipe.name}", file=sys.stderr)
    pod = "--topology", recipe.topology, "--slices", str(recipe.slices), "--mode", "dry"
    with tempfile.TemporaryDirectory() as folder:
        options = maxtext_job.options(folder, dataset_type="synthetic", **recipe.options)
        command = "-m", "pocketpod", "run", *pod, "-m", "benchmarks.maxtext_step", str(view)
        run = subprocess.run(
            [*OFFLINE, sys.executable, *command, *options, "skip_jax_distributed_system=true"],
            env=os.environ | {"DECOUPLE_GCLOUD": "TRUE", "LIBTPU_INIT_ARGS": recipe.flags},
            cwd=folder,
            capture_output=True,
            text=True,
        )
    if not view.exists():
        raise SystemExit(f"{recipe.name} did not get to its step:\n{run.stderr[-4000:]}")


def table(found: Sequence[Result]) -> str:
    lines = [
        "| Recipe | Measured, s | Expected, s | Error | In the range | HBM | Analysis, CPU s |",
        "|---" * 7 + "|",
    ]
    for each in found:
        analysis, memory = each.analysis, each.analysis.memory
        lines.append(
            f"| {each.recipe.name} | {each.recipe.seconds:.2f} | {analysis.expected_seconds:.2f} "
            f"| {each.error:+.0%} | {'yes' if each.is_in_range else 'no'} "
            f"| {memory.total_bytes / (memory.limit_bytes or 1):.0%} | {each.cpu_seconds:.1f} |"
        )
    errors = [abs(each.error) for each in found]
    lines.append(
        f"\nMedian error {statistics.median(errors):.1%}, largest {max(errors):.0%}. "
        f"Of {len(found)}, {sum(each.is_in_range for each in found)} are in their range, and "
        f"{sum(each.analysis.fits for each in found)} fit."
    )
    return "\n".join(lines)
