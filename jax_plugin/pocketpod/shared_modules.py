"""Spares a forked host the teardown of the modules that it shares with the other hosts.

At its exit Python takes every module apart. That writes to all of the shared pages, and copying
those takes a host longer than a small script does. So a host that has nothing to flush or to
finalize leaves JAX's and Python's own modules alone.
"""

import contextlib
import ctypes
import gc
import io
import sys
from typing import Any

import psutil

# The globals of these hold nothing that has to be finalized.
_SPARED = {"jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "pocketpod", "scipy"}
_SPARED |= sys.stdlib_module_names - {"builtins", "sys"}


class _StandIn:
    """Has a module's globals, in case of a late import. Python tears down only real modules."""


_stand_ins: dict[str, Any] = {}


def freeze() -> None:
    """Prepares for the forks. The collector, too, would write to every object and copy its page."""
    for name, module in sys.modules.items():
        if name.partition(".")[0] in _SPARED and isinstance(module, type(sys)):
            _stand_ins[name] = _StandIn()
            _stand_ins[name].__dict__ = vars(module)
    gc.freeze()


def prepare_teardown() -> None:
    """Decides which modules Python tears down. Call it after the last exit handler."""
    if not _stand_ins:
        return
    # Only the objects that were made after the fork are listed. A template has no open file.
    finalized = [each for each in gc.get_objects() if hasattr(type(each), "__del__")]
    for file in finalized:
        # The collector may close a file before the buffer above it.
        if isinstance(file, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    packages = {type(each).__module__.partition(".")[0] for each in finalized}
    writing_modes = {file.mode for file in psutil.Process().open_files()} - {"r"}
    if writing_modes or packages - _SPARED - {"builtins"}:
        gc.unfreeze()
    else:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*map(sys.modules.get, _stand_ins)]))
        sys.modules.update(_stand_ins)
