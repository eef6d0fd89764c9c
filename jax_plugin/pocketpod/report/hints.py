"""One-line hints on an environment that probably does not do what its user meant.

Every JAX process in the environment imports this module, so it must stay light.
"""

import contextlib
import os
import sys
import zlib

from pocketpod import config
from pocketpod.errors import did_you_mean

_PREFIX = "POCKETPOD_"
_SETTINGS = (*(each.variable for each in config.SETTINGS.values()), *config.RUN_VARIABLES.values())
_OTHERS = (
    "POCKETPOD_TRANSFER_SECRET",
    "POCKETPOD_BUILD_CACHE",
    "POCKETPOD_CONDA_CHANNEL",
    "POCKETPOD_PYTHON",
)
_GIVEN = "_POCKETPOD_HINTS"
"""This variable has a checksum of each hint that this process or an ancestor has given."""

printed: list[str] = []
"""The lines that this process has printed, which pytest's capture may have hidden."""


def check_spelling() -> None:
    """Names each variable that looks like one of ours, and is none."""
    for name in sorted(os.environ.keys() - {*_SETTINGS, *_OTHERS}):
        if name.upper().startswith(_PREFIX):
            advice = _advice(name[len(_PREFIX) :])
            give(f"{name!r:.100} is not one of pocketpod's variables, and is ignored.{advice}")


def _advice(name: str) -> str:
    if meant := config.GUESSES.get(name.lower()):
        setting, *value = meant
        return f" Did you mean {'='.join([config.SETTINGS[setting].variable, *value])!r}?"
    known = [each.removeprefix(_PREFIX) for each in (*_SETTINGS, *_OTHERS)]
    return did_you_mean(name, known, _PREFIX)


def unused_settings() -> str | None:
    """Returns the hint for a process that does not select pocketpod, or None without a setting."""
    if not (names := [*filter(config.variable, _SETTINGS)]):
        return None
    return (
        f"{', '.join(names)} {'are' if names[1:] else 'is'} set, but pocketpod is not selected, so "
        "JAX runs without it. Set JAX_PLATFORMS=pocketpod, or use `pocketpod run`."
    )


def give(hint: str | None) -> None:
    """Prints a hint, unless this process or one that has started it has done so."""
    if hint and mark_as_given(hint) and sys.stderr:
        printed.append(f"pocketpod: {hint}")
        with contextlib.suppress(OSError, ValueError):  # The stream may be closed.
            print(printed[-1], file=sys.stderr, flush=True)


def mark_as_given(hint: str) -> bool:
    """Keeps this process and its children from giving a hint. Returns whether it was new."""
    given, checksum = os.environ.get(_GIVEN, "").split(), str(zlib.crc32(ascii(hint).encode()))
    if checksum not in given:
        os.environ[_GIVEN] = " ".join([*given, checksum])
    return checksum not in given
