"""Compiles Python sources, as an installer would. Under Bazel no process may keep its own bytecode.

Usage: compile_bytecode.py SOURCE... BYTECODE...
"""

import py_compile
import sys


def main(paths: list[str]) -> None:
    count = len(paths) // 2
    for source, bytecode in zip(paths[:count], paths[count:], strict=True):
        checked = py_compile.PycInvalidationMode.CHECKED_HASH
        py_compile.compile(source, bytecode, doraise=True, invalidation_mode=checked)


if __name__ == "__main__":
    main(sys.argv[1:])
