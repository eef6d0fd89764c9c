"""Runs every benchmark that needs no MaxText, each in a process of its own."""

import argparse
import subprocess
import sys

NAMES = """overhead folding copies sharding_groups transfer hosts many_hosts checkpoints
large_models compile_only planning report stress ragged_dot kernels memory_accuracy
cost_accuracy""".split()  # noqa: SIM905


def main() -> None:
    argparse.ArgumentParser("benchmarks", description=__doc__).parse_args()
    failed = []
    for name in NAMES:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    sys.exit(f"These did not run to their end: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
