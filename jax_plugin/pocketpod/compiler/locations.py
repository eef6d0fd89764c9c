"""The user's source lines, as JAX leaves them on ops."""

import functools
import re
from collections.abc import Sequence

from jax.extend.mlir import ir


def frames_of(location: ir.Location) -> list[tuple[str, int]]:
    """Returns the file and the line of each of a location's frames, the innermost first."""
    found = re.findall(r'"([^"]+)":(\d+):\d+', str(location))
    return [(_unescaped(name), int(line)) for name, line in found]


def line_of(location: ir.Location) -> tuple[str, int] | None:
    return next(iter(frames_of(location)), None)


def line_in(ops: Sequence[ir.Operation]) -> str:
    """Returns a line such as "train.py:41", for the last of `ops` that has one."""
    line = next(filter(None, (line_of(op.location) for op in reversed(ops))), None)
    return f"{line[0]}:{line[1]}" if line else ""


def source_of(ops: Sequence[ir.Operation]) -> str:
    """Returns `line_in` as a clause, such as " at train.py:41"."""
    line = line_in(ops)
    return line and f" at {line}"


@functools.lru_cache(maxsize=256)
def _unescaped(path: str) -> str:
    """MLIR prints a byte that is not plain ASCII as a backslash and two hex digits."""
    raw = re.sub(rb"\\([0-9A-F]{2})", lambda byte: bytes([int(byte[1], 16)]), path.encode())
    return raw.decode(errors="replace")
