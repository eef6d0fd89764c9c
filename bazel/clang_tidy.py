"""Runs clang-tidy on the files in compile_commands.json, but not again on what it has passed.

Usage: clang_tidy.py CLANG_TIDY
"""

import concurrent.futures
import functools
import hashlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PASSED: Path = runpy.run_path(str(ROOT / "bazel/fetch.py"))["CACHE"] / "clang-tidy"


@functools.cache
def digest(path: str) -> bytes:
    return hashlib.sha256((ROOT / path).read_bytes()).digest()


def key_of(command: dict[str, Any], tool: str) -> str:
    """Returns a hash of all that decides the verdict, which is the same in every checkout."""
    compiler, *flags = command["arguments"]
    for option in ("-MF", "-o"):
        del flags[flags.index(option) : flags.index(option) + 2]
    flags.remove("-MD")
    rule = subprocess.check_output([compiler, *flags, "-M"], cwd=ROOT, text=True)
    inputs = [".clang-tidy", *(word for word in rule.split()[1:] if word != "\\")]
    portable = [tool, *(flag for flag in flags if not os.path.isabs(flag))]
    return hashlib.sha256(repr(portable).encode() + b"".join(map(digest, inputs))).hexdigest()


def passes(command: dict[str, Any], tool: str) -> bool:
    stamp = PASSED / key_of(command, tool)
    if stamp.exists():
        return True
    if subprocess.call([tool, "--quiet", "-p", ".", command["file"]], cwd=ROOT) != 0:
        return False
    stamp.touch()
    return True


def main(tool: str) -> None:
    PASSED.mkdir(exist_ok=True)
    commands = json.loads((ROOT / "compile_commands.json").read_text())
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all([*pool.map(functools.partial(passes, tool=tool), commands)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
