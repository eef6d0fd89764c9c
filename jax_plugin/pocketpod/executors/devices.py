"""The CPU devices that stand in for a pod's."""

import threading
from collections.abc import Hashable

from pocketpod.compat import xla


class Devices:
    """Lends a program the first devices of a private client, whichever pod devices it is for.

    So the engine's cost follows the largest program and not the pod, and an array that was made
    for one set of pod devices serves any other of that size.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[int, tuple[xla.Device, ...]] = {}
        self._layout_ids: dict[Hashable, int] = {}

    def first(self, count: int) -> tuple[xla.Device, ...]:
        # A client's size is fixed and each of its devices costs threads, so they come in doubles.
        size = 1 << (count - 1).bit_length()
        with self._lock:
            if size not in self._clients:
                self._clients[size] = tuple(xla.make_client(size).devices())
            return self._clients[size][:count]

    def layout_id(self, kind: Hashable) -> int:
        """The number that names a kind of array, however its executor tells kinds apart."""
        with self._lock:
            return self._layout_ids.setdefault(kind, len(self._layout_ids))
