"""The CPU time that `pocketpod.plan` takes for a candidate of the scanned 70B model.

The baseline is JAX's own part of that: tracing and lowering the step.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import pocketpod
from benchmarks.results import Row, print_table

_EXAMPLES = Path(__file__).parents[1] / "examples"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topologies", default="v5p-256..1024,v6e-256")
    topologies = parser.parse_args().topologies
    sys.path.append(str(_EXAMPLES))
    build, plan = runpy.run_path(str(_EXAMPLES / "plan_70b.py"))["build"], pocketpod.plan
    building = 0.0

    def timed_build(devices: Any, mesh: Any) -> Any:
        nonlocal building
        start = time.process_time()
        lowered = build(devices, mesh, batch=512)
        building += time.process_time() - start
        return lowered

    start = time.process_time()
    result = plan(timed_build, topologies, mesh_axes=("fsdp", "tensor"))
    # A mesh that does not divide the weights fails early, and must not lower the mean.
    count = sum(candidate.outcome != "failed" for candidate in result)
    each = (time.process_time() - start) / count
    print_table(
        [
            Row(f"each of {count} candidates", "CPU s", each, None, 1),
            Row("the same, beside tracing and lowering", "CPU s", each, building / count),
        ]
    )


if __name__ == "__main__":
    main()
