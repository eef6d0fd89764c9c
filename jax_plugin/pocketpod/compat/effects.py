"""JAX's waits for the effects of programs, as in `jax.effects_barrier` and at exit."""

from collections.abc import Callable
from typing import Any

from jax._src import dispatch

from pocketpod import _native


def wait(original: Callable[[Any], None], self: Any) -> None:
    """Waits in short steps, between which Python handles signals."""
    while self.output_runtime_tokens and not _native.await_callbacks(50):
        pass
    original(self)


def abandon() -> None:
    """Keeps JAX's exit handler from waiting for this thread's effects."""
    dispatch.runtime_tokens.clear()
