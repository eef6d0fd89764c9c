"""Wraps a function of `os` so that other libraries cannot tell it from the original."""

import functools
import os
import posix
from collections.abc import Callable


def wrap(name: str, wrapper: Callable[..., object]) -> None:
    """Makes `os.name(...)` call `wrapper(original, ...)`. The function can still be pickled."""
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    for module in (os, posix):
        setattr(module, name, wrapped)
    for functions in (os.supports_fd, os.supports_dir_fd):
        if original in functions:
            functions.add(wrapped)
