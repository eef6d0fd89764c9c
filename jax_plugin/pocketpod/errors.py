"""Our warnings, and errors in the form that JAX gives those of a backend."""

from typing import Literal

Code = Literal[
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "FAILED_PRECONDITION",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "UNIMPLEMENTED",
]


class DryRunWarning(UserWarning):
    """Zeros were read in place of an array that dry mode has not computed."""


class ShardingGroupWarning(UserWarning):
    """A sharding group compiles, but probably not to what was meant."""


def error(code: Code, message: str) -> Exception:
    """Returns an exception that crosses the C API with its code, as XLA's own do."""
    import jax  # Importing pocketpod must not import JAX.

    exception: Exception = jax.errors.JaxRuntimeError(f"{code}: {message}")
    return exception
