"""Runs a Python program with pocketpod selected."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pocketpod import config


def environment_with(given: Mapping[str, object]) -> dict[str, str]:
    """This process's, with pocketpod selected and the settings that are `given`."""
    variables = {config.SETTINGS[k].variable: str(v) for k, v in given.items() if v is not None}
    if os.environ.get("JAX_PLATFORMS", "").split(",")[0] != config.PLATFORM:
        variables["JAX_PLATFORMS"] = config.PLATFORM
    environment = {**os.environ, **variables}
    environment.pop("JAX_PLATFORM_NAME", None)  # This older variable would overrule that.
    return environment


def replace_this_process(program: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Becomes `python program...`, so that signals and the exit code need no passing on."""
    os.execve(sys.executable, [sys.executable, *program], environment)
