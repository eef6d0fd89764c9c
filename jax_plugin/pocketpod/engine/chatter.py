"""Keeps the line that Gloo prints for each device it connects out of the script's output.

No setting turns it off. Its threads print a word at a time, so the words of several lines mix with
each other and with the script's. But Gloo goes through the C library's `stdout`, and Python does
not.
"""

import contextlib
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO

from pocketpod import _native

_FIRST_WORDS = b"[Gloo] Rank "
_WORDS = re.compile(
    rb"\[Gloo\] Rank | is connected to | peer ranks\. "
    rb"|Expected number of connected peer ranks is : |[\d\n]"
)


class Chatter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._held: BinaryIO
        self._original: int

    @contextlib.contextmanager
    def dropped(self) -> Iterator[None]:
        """If other C code prints meanwhile, all of it is passed on at the end, Gloo's part too."""
        with self._lock:
            if self._users == 0:
                self._held = tempfile.TemporaryFile()  # noqa: SIM115
                self._original = _native.point_c_stdout_at(self._held.fileno())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._restore()

    def _restore(self) -> None:
        _native.point_c_stdout_at(self._original)
        with self._held as held:
            held.seek(0)
            text = held.read()
        if _WORDS.sub(b"", text) or text.count(b"\n") != text.count(_FIRST_WORDS):
            with contextlib.suppress(OSError), open(self._original, "wb", closefd=False) as stdout:
                stdout.write(text)
