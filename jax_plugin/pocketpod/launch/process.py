"""Runs a Python program with pocketpod selected."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pocketpod import config


def replace_this_process(arguments: Sequence[str], given: Mapping[str, object]) -> NoReturn:
    """Becomes `python arguments...`, so that signals and the exit code need no passing on."""
    variables = {config.SETTINGS[k].variable: str(v) for k, v in given.items() if v is not None}
    if os.environ.get("JAX_PLATFORMS", "").split(",")[0] != config.PLATFORM:
        variables["JAX_PLATFORMS"] = config.PLATFORM
    os.environ.pop("JAX_PLATFORM_NAME", None)  # This older variable would overrule that.
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, **variables})
