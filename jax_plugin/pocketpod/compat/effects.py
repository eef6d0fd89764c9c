"""JAX's waits for the effects of programs, as in `jax.effects_barrier` and at exit."""

from collections.abc import Callable
from typing import Any

from jax._src import dispatch

from pocketpod import _native
from pocketpod.compat.hooks import Hook, wrap


def hooks() -> list[Hook]:
    def block_until_ready(original: Callable[[Any], None], self: Any) -> None:
        # jaxlib's own wait for a token does not notice Ctrl-C.
        while self.output_runtime_tokens and not _native.await_callbacks(50):
            pass
        original(self)

    return [wrap(dispatch.RuntimeTokenSet, "block_until_ready", block_until_ready)]


def abandon() -> None:
    """Keeps JAX's exit handler from waiting for this thread's effects."""
    dispatch.runtime_tokens.clear()
