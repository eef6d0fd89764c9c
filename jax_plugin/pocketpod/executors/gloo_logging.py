"""Keeps the line that Gloo prints for each device it connects out of the script's output.

No setting turns it off. Its threads print a word at a time, so the words of several lines mix with
each other and with the script's. But Gloo goes through the C library's `stdout`, and Python does
not.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator

from pocketpod import _native

_FIRST_WORDS = b"[Gloo] Rank "
_WORDS = re.compile(
    rb"\[Gloo\] Rank | is connected to | peer ranks\. "
    rb"|Expected number of connected peer ranks is : |[\d\n]"
)


@contextlib.contextmanager
def dropped() -> Iterator[None]:
    """Drops what Gloo prints within the block. Only one thread at a time may use it.

    If other C code prints meanwhile, all of it is passed on at the end, Gloo's part too.
    """
    with tempfile.TemporaryFile() as held:
        original = _native.redirect_c_stdout(held.fileno())
        try:
            yield
        finally:
            _native.redirect_c_stdout(original)
            held.seek(0)
            text = held.read()
            if _WORDS.sub(b"", text) or text.count(b"\n") != text.count(_FIRST_WORDS):
                with contextlib.suppress(OSError), open(original, "wb", closefd=False) as stdout:
                    stdout.write(text)
