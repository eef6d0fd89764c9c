"""Shows a progress line on the terminal during a slow step."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from pocketpod.analysis.text import printable

_DELAY_SECONDS = 2.0
_STDERR = 2
_ERASE_REST, _ERASE_ALL = "\x1b[K", "\x1b[2K"


@contextlib.contextmanager
def shown(activity: str) -> Iterator[None]:
    """Shows `activity` and its elapsed time once the block is slow, and erases it at the end."""
    has_ended, start = threading.Event(), time.monotonic()

    def show() -> None:
        if has_ended.wait(_DELAY_SECONDS):
            return
        while not has_ended.is_set():
            _write(
                f"pocketpod: {printable(activity)}, {time.monotonic() - start:.0f} s{_ERASE_REST}"
            )
            has_ended.wait(1)
        _write(_ERASE_ALL)

    thread = threading.Thread(target=show, name="pocketpod-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _write(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"{line}\r".encode())
