"""Lists the files that a candidate's Python processes read, for a plan that is resumed.

`pocketpod.pth` starts this, since a script may read its settings before it imports JAX.
"""

import contextlib
import functools
import os
import sys
from typing import Any

VARIABLE = "_POCKETPOD_INPUTS"
"""This variable names the list, in which a null byte ends each path."""

_NOT_FILES = (b"/dev/", b"/proc/", b"/sys/")


@functools.cache  # A virtual environment's .pth files are run twice.
def watch() -> None:
    listing, listed, is_finalizing = os.environ[VARIABLE], set[bytes](), sys.is_finalizing

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or is_finalizing():  # At the very end, modules lose their names.
            return
        name, _, flags = arguments
        with contextlib.suppress(OSError, TypeError):  # The name may be a file descriptor.
            path = os.path.abspath(os.fsencode(name))
            is_input = flags & os.O_ACCMODE == os.O_RDONLY and not path.startswith(_NOT_FILES)
            if is_input and not path.endswith(b".pyc") and path not in listed:
                listed.add(path)
                with open(listing, "ab") as file:
                    file.write(path + b"\0")

    sys.addaudithook(hook)
