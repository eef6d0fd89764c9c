"""Guards h5py and safetensors, which write files from native code, at their Python entry points.

safetensors makes its system calls without libc, so preloading does not see them. h5py needs this
only in a process that was running before the dry run began, as in a notebook.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from pocketpod import import_hooks
from pocketpod.file_guard import policy


@functools.cache
def install() -> None:
    import_hooks.after_import("h5py", _guard_h5py)
    import_hooks.after_import("safetensors", _guard_safetensors)


def _guard_h5py(h5py: ModuleType) -> None:
    original = h5py.File.__init__

    @functools.wraps(original)
    def checked(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode in ("w", "r+", "a") and isinstance(name, str | bytes | os.PathLike):
            policy.check_open(name, os.O_RDWR)
        original(self, name, mode, *args, **kwargs)

    h5py.File.__init__ = checked


def _guard_safetensors(safetensors: ModuleType) -> None:
    original = safetensors.serialize_file

    @functools.wraps(original)
    def checked(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        policy.check_open(filename, os.O_WRONLY)
        return original(tensor_dict, filename, *args, **kwargs)

    # safetensors has a module for each framework, and those import the function by name.
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == "safetensors" and hasattr(module, "serialize_file"):
            vars(module)["serialize_file"] = checked
