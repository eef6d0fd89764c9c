"""Buffers as plain text."""

from collections.abc import Sequence

from pocketpod import _native
from pocketpod.analysis.memory import Buffer

_MOST_NAME_CHARACTERS = 60


def table(buffers: Sequence[Buffer]) -> str:
    """An indented line for each."""
    rows = [
        (
            _native.format_bytes(buffer.bytes).rjust(10),
            f"{buffer.dtype}[{','.join(map(str, buffer.shape))}]",
            buffer.kind,
            _shortened(buffer.name),
            buffer.sharding,
            buffer.source,
        )
        for buffer in buffers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        for row in rows
    )
    # A path may have bytes that are no UTF-8.
    return "\n".join(f" {line.rstrip()}" for line in lines).encode(errors="replace").decode()


def _shortened(name: str) -> str:
    """Its end says the most."""
    is_long = len(name) > _MOST_NAME_CHARACTERS
    return "..." + name[3 - _MOST_NAME_CHARACTERS :] if is_long else name
