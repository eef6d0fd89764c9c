"""What happens when a script reads an array that dry mode has not computed."""

import atexit
import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator

from pocketpod.compat import xla
from pocketpod.config import Settings
from pocketpod.errors import DryRunWarning, error


class DryReads:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._thread = threading.local()
        self._warned = threading.Lock()

    def allow(self) -> None:
        """Returns if the read may give zeros."""
        if getattr(self._thread, "is_moving", False):
            return
        settings = self._settings()
        cause = (
            "This is a dry run, and this array was not computed: it is larger than "
            f"{settings.dry_limit:,} bytes, or depends on one that is."
        )
        if settings.dry_reads == "error":
            raise error(
                "FAILED_PRECONDITION",
                f"{cause} Raise --dry-limit, or read zeros in its place with --dry-reads zeros.",
            )
        if self._warned.acquire(blocking=False):
            atexit.register(_remind)
            message = (
                f"THESE NUMBERS ARE NOT REAL. {cause} It reads as zeros, and so do all others "
                "like it, also when they are saved. To stop instead: --dry-reads error."
            )
            warnings.warn_explicit(message, DryRunWarning, *(xla.user_line() or ("pocketpod", 0)))

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """For reads by this thread that only carry an array to other devices."""
        self._thread.is_moving = True
        try:
            yield
        finally:
            self._thread.is_moving = False


def _remind() -> None:
    print("pocketpod: That was a DRY RUN. Not all of its numbers are real.", file=sys.stderr)
