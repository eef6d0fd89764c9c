"""The internals of JAX that our tests need, and that running JAX's own tests needs."""

import importlib
from pathlib import Path
from typing import Any

import jax
from jax._src import dispatch
from jaxlib.cpu import _lapack


def skip_and_tolerate_as(platform: str) -> None:
    """Gives JAX's tests that platform's skips and tolerances, whichever backend they run on."""
    test_util: Any = importlib.import_module("jax._src.test_util")  # It defines the flag.
    test_util.running_in_cloud_tpu_vm = platform == "tpu"
    jax.config.update("jax_test_dut", platform)


def import_test_helpers_from(checkout: Path) -> None:
    """Lets JAX's tests import the helpers that its wheel lacks. The wheel's own modules win."""
    for package in ("jax._src", "jax._src.pallas"):
        importlib.import_module(package).__path__.append(
            str(checkout.joinpath(*package.split(".")))
        )


def forget_failed_effects() -> None:
    """Keeps JAX from passing a callback's failure on to every later effect and barrier."""
    dispatch.runtime_tokens.clear()


def lapack_kernel(name: str) -> object:
    """Returns a LAPACK kernel, which serves tests as an FFI handler that needs no compiler."""
    _lapack.initialize()
    return _lapack.registrations()[name]
