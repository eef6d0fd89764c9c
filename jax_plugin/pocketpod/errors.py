"""Errors in the form that JAX gives those of a backend."""

from typing import Literal

import jax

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


def error(code: Code, message: str) -> Exception:
    """An exception that crosses the C API with its code, as XLA's own do."""
    exception: Exception = jax.errors.JaxRuntimeError(f"{code}: {message}")
    return exception
