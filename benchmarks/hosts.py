"""Two hosts against two processes of the cpu backend, and how soon a failed job ends."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.results import Row, print_table

LAUNCH = (sys.executable, "-m", "pocketpod", "run", "--topology=v5e:1x1", "--slices=2", "--hosts=2")
HOST = ("-m", "benchmarks.hosts_program")


def run(*arguments: str) -> str:
    """Runs the job, and returns what host 1 prints."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    result = subprocess.run(
        [*LAUNCH, *HOST, *arguments], env=environment, capture_output=True, text=True
    )
    printed = [line for line in result.stdout.splitlines() if line.startswith("[host 1] ")]
    if not printed:
        raise RuntimeError(result.stderr)
    return printed[-1].removeprefix("[host 1] ")


def rows(rounds: int, shrink: int, faults: list[str]) -> Iterator[Row]:
    for case, ours, theirs, limit in json.loads(run("speeds", str(rounds), str(shrink))):
        yield Row(case, "ms", 1e3 * ours, 1e3 * theirs, limit)
    for fault in faults:
        moment = float(run(fault))
        yield Row(f"End of the job after a host {fault}", "s", time.time() - moment, None, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    parser.add_argument("--faults", nargs="*", default=["raises", "crashes", "exits", "diverges"])
    flags = parser.parse_args()
    print_table(rows(flags.rounds, flags.shrink, flags.faults))


if __name__ == "__main__":
    main()
