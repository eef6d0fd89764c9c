"""Keeps a dry run from overwriting, moving or deleting the files that were there before it.

A change has to be refused before it has any effect: `np.save` truncates its file before it reads
the array. One policy decides, in `xla_plugin/file_guard/`. Python's own calls reach it through an
audit hook. Native code reaches it in the processes that start from now on, which preload it.
"""

import os
import time

from pocketpod import config
from pocketpod.file_guard import audit, libraries, policy
from pocketpod.file_guard.policy import suspended

__all__ = ["apply_settings", "inherit", "suspended"]

_VARIABLE = "_POCKETPOD_DRY_RUN"
"""This variable passes a guarded run's start, in nanoseconds, and its id to child processes."""

_CLOCK_REALTIME_COARSE = 5  # Linux stamps files with this clock, which lags by up to a tick.
_is_inherited = False


def apply_settings(settings: config.Settings) -> None:
    """Starts or stops guarding, as `settings` ask, in this process and those that it starts."""
    names_mode = config.names_mode(settings)
    if _is_inherited and not (names_mode or settings.dry_overwrite):
        return  # A dry run's child stays guarded unless its own settings say otherwise.
    if not settings.is_dry or settings.dry_overwrite:
        if os.environ.pop(_VARIABLE, None):
            policy.stop()
            _set_preloading(False)
    elif _VARIABLE in os.environ:
        _join()
    else:
        start = time.time_ns()
        while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= start:
            time.sleep(0.001)  # From then on, every new file has a later time stamp.
        _start(start)


def inherit() -> None:
    """Starts guarding a process that a guarded one has started."""
    global _is_inherited
    _is_inherited = True
    _join()


def _join() -> None:
    _start(*map(int, os.environ[_VARIABLE].split()))


def _start(start: int, run_id: int = -1) -> None:
    os.environ[_VARIABLE] = f"{start} {policy.start(start, run_id)}"
    audit.install()
    libraries.install()
    _set_preloading(True)


def _set_preloading(is_on: bool) -> None:
    entries = {
        "LD_PRELOAD": str(policy.LIBRARY),
        # A program that was built with AddressSanitizer would refuse any other preloaded library.
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    if " " in str(policy.LIBRARY):  # LD_PRELOAD is split at spaces, and the search path is not.
        entries |= {
            "LD_PRELOAD": policy.LIBRARY.name,
            "LD_LIBRARY_PATH": str(policy.LIBRARY.parent),
        }
    for variable, ours in entries.items():
        kept = [each for each in os.environ.pop(variable, "").split(":") if each not in ("", ours)]
        if value := ":".join([*kept, ours] if is_on else kept):
            os.environ[variable] = value
