"""Times examples/plan_maxtext.sh, and compares its best for a v6e-256 with Google's recipe."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import recipes
from benchmarks.results import Row, print_table

_EXAMPLE = Path(__file__).parents[1] / "examples" / "plan_maxtext.sh"
_RECIPE, _MOST_MINUTES = "llama3.1-8b@v6e-256", 15


def main() -> None:
    recipe = next(each for each in recipes.published() if each.name == _RECIPE)
    with tempfile.TemporaryDirectory() as folder:
        path, start = f"{Path(sys.executable).parent}:{os.environ['PATH']}", time.monotonic()
        command = [*recipes.OFFLINE, str(_EXAMPLE), "--report", "plan"]
        subprocess.run(command, env=os.environ | {"PATH": path}, cwd=folder, check=True)
        minutes = (time.monotonic() - start) / 60
        candidates = json.loads(Path(folder, "plan", "plan.json").read_text())["candidates"]
        start = time.monotonic()
        (published,) = recipes.results(Path(folder), [recipe])
        one_run = time.monotonic() - start
    best = next(each for each in candidates if each["topology"] == recipe.topology)
    runs = sum(len(each["tried"]) for each in candidates)
    ours = best["expected_seconds"] / best["values"]["batch"]
    theirs = published.analysis.expected_seconds / int(recipe.options["per_device_batch_size"])
    print_table(
        [
            Row(f"{len(candidates)} searches in {runs} runs", "min", minutes, None, _MOST_MINUTES),
            Row("the same for each run, beside one run alone", "s", 60 * minutes / runs, one_run),
            Row("the best's estimate for a sequence, beside the recipe's", "s", ours, theirs, 1),
        ]
    )


if __name__ == "__main__":
    main()
