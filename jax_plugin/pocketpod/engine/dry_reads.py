"""What happens when a script reads an array that dry mode has not computed."""

import atexit
import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator

from pocketpod import _native
from pocketpod.compat import xla
from pocketpod.config import Settings
from pocketpod.errors import DryRunWarning, error

# These modules read arrays only to store them, and may do so in slices of any size.
_CHECKPOINTERS = (
    "equinox._serialisation",
    "flax.serialization",
    "flax.training.checkpoints",
    "jax.experimental.array_serialization",
    "orbax.checkpoint",
    "safetensors",
)


class DryReads:
    def __init__(self) -> None:
        self._thread = threading.local()
        self._warned = threading.Lock()

    def allow(self, settings: Settings, *, is_large: bool, is_transfer: bool) -> None:
        """Returns if the read may give zeros, and raises otherwise.

        An array is large if it is above `_native.MAX_SMALL_BYTES`, or is a shard of one that is.
        """
        if self._is_moving():
            return
        absent = "" if settings.as_host is None else " or on the absent hosts"
        cause = (
            "This is a dry run, and this array was not computed: it is larger than "
            f"{settings.dry_limit:,} bytes, is one of too many in a checkpoint, or depends on "
            f"such an array{absent}."
        )
        if refusal := _refusal(settings.dry_reads, is_large=is_large, is_transfer=is_transfer):
            raise error("FAILED_PRECONDITION", f"{cause} {refusal}")
        if self._warned.acquire(blocking=False):
            atexit.register(_remind)
            stored = ", also when they are saved" if settings.dry_reads == "zeros" else ""
            message = (
                f"THESE NUMBERS ARE NOT REAL. {cause} It reads as zeros, and so do all others "
                f"like it{stored}. To stop instead: --dry-reads error."
            )
            warnings.warn_explicit(message, DryRunWarning, *(xla.user_line() or ("pocketpod", 0)))

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Allows this thread's reads within the block, which only move arrays between devices."""
        was_moving, self._thread.is_moving = self._is_moving(), True
        try:
            yield
        finally:
            self._thread.is_moving = was_moving

    def _is_moving(self) -> bool:
        return getattr(self._thread, "is_moving", False)


def _refusal(policy: str, *, is_large: bool, is_transfer: bool) -> str:
    """Returns the end of the error's message, or an empty string if the read is allowed."""
    zeros = "read zeros in its place with --dry-reads zeros (POCKETPOD_DRY_READS=zeros)."
    if policy == "zeros":
        return ""
    if policy == "error":
        return f"Raise --dry-limit, or {zeros}"
    if is_transfer:
        return f"It cannot be transferred. Leave the transfer out of a dry run, or {zeros}"
    if _is_checkpointing():
        return f"It cannot be saved. Turn off checkpointing for a dry run, or {zeros}"
    if is_large:
        return (
            f"Only arrays of up to {_native.format_bytes(_native.MAX_SMALL_BYTES)} read as zeros, "
            "such as losses, so that zeros are not saved in place of weights. Turn off "
            f"checkpointing or whatever else reads it, or {zeros}"
        )
    return ""


def _is_checkpointing() -> bool:
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(str(name).startswith(_CHECKPOINTERS) for name in modules)


def _remind() -> None:
    print("pocketpod: That was a DRY RUN. Not all of its numbers are real.", file=sys.stderr)
