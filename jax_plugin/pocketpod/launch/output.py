"""Forwards the hosts' output line by line, with the host's index in front of each line."""

import os
import re
import select

STDOUT, STDERR = 1, 2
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


class Pipe:
    """A pipe from a host, which the launcher reads without blocking."""

    def __init__(self) -> None:
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self.is_open = True
        self._unfinished = b""

    def read(self) -> bytes:
        """Returns what one read yields, so that a writer that never pauses cannot block us."""
        try:
            data = os.read(self.descriptor, _MAX_LINE_BYTES)
        except BlockingIOError:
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


class Forwarder:
    """Copies one host's standard output and standard error to the launcher's."""

    def __init__(self, host: int, hosts: int) -> None:
        self.pipes = {STDOUT: Pipe(), STDERR: Pipe()}
        self._tag = f"[host {host:>{len(str(hosts - 1))}}] ".encode()

    def forward(self, *, is_last: bool = False) -> None:
        for destination, pipe in self.pipes.items():
            write(destination, b"".join(self._tag + line for line in pipe.lines(is_last=is_last)))
