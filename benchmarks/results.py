"""Prints measurements beside their baselines and targets."""

import dataclasses
import os
import platform
from collections.abc import Iterable

import jax


@dataclasses.dataclass(frozen=True)
class Row:
    case: str
    unit: str
    ours: float
    baseline: float | None
    limit: float | None = None
    """The most that `ours / baseline` may be, or `ours` itself if there is no baseline."""

    def __str__(self) -> str:
        figure = self.ours / self.baseline if self.baseline else self.ours
        unit = "x" if self.baseline else f" {self.unit}"
        cells = (
            self.case,
            f"{self.ours:.4g} {self.unit}",
            f"{self.baseline:.4g} {self.unit}" if self.baseline else "",
            f"{figure:.3g}x" if self.baseline else "",
            "" if self.limit is None else f"{self.limit:.3g}{unit}",
            "" if self.limit is None else "met" if figure <= self.limit else "MISSED",
        )
        return f"| {' | '.join(cells)} |"


def print_table(rows: Iterable[Row]) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {cores} cores\n")
    print("| Case | pocketpod | Baseline | Ratio | At most | |\n|---|---|---|---|---|---|")
    for row in rows:
        print(row, flush=True)
