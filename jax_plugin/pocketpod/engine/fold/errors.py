"""The two ways in which folding gives up."""

import re
from collections.abc import Sequence

from jax.extend.mlir import ir


class Unfoldable(Exception):
    """The program has an op that needs real devices beside each other. The text names it."""


class NoGlobalView(Exception):
    """What the program does depends on how it is partitioned, so global arrays cannot tell."""


def source_of(ops: Sequence[ir.Operation]) -> str:
    """Such as " at train.py:41", for the innermost of `ops` that has a source line."""
    lines = (re.search(r'"([^"]+)":(\d+):\d+', str(op.location)) for op in reversed(ops))
    line = next(filter(None, lines), None)
    return f" at {line[1]}:{line[2]}" if line else ""
