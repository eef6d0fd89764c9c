"""What running JAX's own tests needs."""

import importlib

import jax


def skip_and_tolerate_as(platform: str) -> None:
    """Gives the tests that platform's skips and tolerances, whichever backend they run on."""
    importlib.import_module("jax._src.test_util")  # It defines the flag.
    jax.config.update("jax_test_dut", platform)
