"""Lists the files that a candidate's Python processes open, for a plan that is resumed.

`pocketpod.pth` starts this, since a script may read its settings before it imports JAX.
"""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

VARIABLE = "_POCKETPOD_INPUTS"
"""This variable names the list, which has a line of JSON for each file."""

_NOT_FILES = ("/dev/", "/proc/", "/sys/")

Stamp = list[int] | None
"""The time of a file's last change and its size, or None if there is no such file."""


def stamp_of(path: str) -> Stamp:
    return [(status := os.stat(path)).st_mtime_ns, status.st_size] if os.path.isfile(path) else None


def read(listing: Path) -> dict[str, Stamp]:
    """Returns each file that was opened only to be read, with its stamp when it first was."""
    *whole_lines, _ = listing.read_text().split("\n")
    entries = [*map(json.loads, whole_lines)]
    written = {path for path, is_written, _ in entries if is_written}
    return {path: stamp for path, _, stamp in reversed(entries) if path not in written}


@functools.cache  # A virtual environment's .pth files are run twice.
def watch() -> None:
    listing, is_finalizing = os.path.abspath(os.environ[VARIABLE]), sys.is_finalizing
    listed = {(listing, True)}  # Otherwise the hook's own call of `open` would be listed.

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or is_finalizing():  # At the very end, modules lose their names.
            return
        name, _, flags = arguments
        with contextlib.suppress(OSError, TypeError):  # The name may be a file descriptor.
            path = os.path.abspath(os.fsdecode(name))
            entry = path, flags & os.O_ACCMODE != os.O_RDONLY
            if not (entry in listed or path.startswith(_NOT_FILES) or path.endswith(".pyc")):
                listed.add(entry)
                with open(listing, "a") as file:
                    file.write(json.dumps([*entry, stamp_of(path)]) + "\n")

    sys.addaudithook(hook)
