"""Forwards the hosts' output line by line, with the host's index in front of each line."""

import os
import re
import select
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from pocketpod.launch import merged_output

STDOUT, STDERR = 1, 2
_MAX_UNMERGED_HOSTS = 4
_MAX_LINE_BYTES = 1 << 20
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


def log(text: str) -> None:
    """Prints a message of the launcher itself on standard error."""
    write(STDERR, f"pocketpod: {text}\n".encode(errors="backslashreplace"))


def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [descriptor], [])  # A terminal may have been left non-blocking.
        rest = rest[os.write(descriptor, rest) :]


def readable(descriptors: Sequence[int], seconds: float) -> bool:
    """Waits until one of `descriptors` can be read, and returns False if none can in time."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


class Pipe:
    """A pipe from a host, which the launcher reads without blocking."""

    def __init__(self, path: Path | None = None) -> None:
        """With a `path`, other processes can open the pipe there."""
        if path:
            os.mkfifo(path)
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            self.write_end = os.open(path, os.O_WRONLY)
        else:
            self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self.is_open = True
        self._unfinished = b""

    def read(self) -> bytes:
        """Returns what one read yields, so that a writer that never pauses cannot block us."""
        try:
            data = os.read(self.descriptor, _MAX_LINE_BYTES)
        except BlockingIOError:
            self.is_open = True  # A named pipe can get a new writer after its last has gone.
            return b""
        self.is_open = bool(data)
        return data

    def lines(self, *, is_last: bool = False) -> list[bytes]:
        """Returns the new complete lines. A progress bar's carriage return also ends a line."""
        text = self._unfinished + self.read()
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._unfinished = _LINE.findall(text, 0, end), text[end:]
        is_final = is_last or not self.is_open
        if self._unfinished and (is_final or len(self._unfinished) >= _MAX_LINE_BYTES):
            lines.append(self._unfinished + b"\n")
            self._unfinished = b""
        return lines


class Sink:
    """Copies the hosts' lines to the launcher's standard output and standard error."""

    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        streams = (STDOUT, STDERR) if hosts > _MAX_UNMERGED_HOSTS else ()
        self._mergers = {stream: merged_output.LineMerger(hosts) for stream in streams}

    def add(self, host: int, stream: int, lines: Sequence[bytes]) -> None:
        if merger := self._mergers.get(stream):
            merger.add(host, lines, time.monotonic())
        elif lines:
            tag = merged_output.tag([host], self._hosts)
            write(stream, b"".join(tag + line for line in lines))

    def flush(self, live: Collection[int] = ()) -> None:
        """Writes the held lines, except those that a host in `live` may be about to print too."""
        for stream, merger in self._mergers.items():
            write(stream, b"".join(merger.take(live, time.monotonic())))
