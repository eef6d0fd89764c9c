"""Formats a `faulthandler` dump like a Python traceback."""

import linecache
import os
import re
import sysconfig

import pocketpod
from pocketpod.launch import host_main

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")
_POCKETPOD = os.path.dirname(pocketpod.__file__) + os.sep
_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")), "<")
_MAX_OTHER_THREADS = 3

Frame = tuple[str, int, str]


def render(dump: str) -> str:
    """Returns the stacks of the main thread and of a few threads in user code, as in callbacks."""
    *others, main = map(_frames, dump.strip().split("\n\n"))
    user = [t for t in dict.fromkeys(others) if any(not f[0].startswith(_LIBRARIES) for f in t)]
    shown = ["".join(map(_format, thread)) for thread in (main, *user[:_MAX_OTHER_THREADS])]
    return "and, in another thread:\n".join(shown)


def _frames(thread: str) -> tuple[Frame, ...]:
    """Returns a thread's frames without pocketpod's own, with the most recent call last."""
    frames = [
        (_ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), path), int(line), function)
        for path, line, function in reversed(_FRAME.findall(thread))
    ]
    return tuple(
        f for f in frames if not (host_main.is_launcher_frame(f[0]) or f[0].startswith(_POCKETPOD))
    )


def _format(frame: Frame) -> str:
    path, line, function = frame
    source = linecache.getline(path, line).strip()
    return f'  File "{path}", line {line}, in {function}\n' + (f"    {source}\n" if source else "")
