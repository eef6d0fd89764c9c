"""The private CPU devices on which the engine computes.

A program gets the first of them, whichever pod devices it is for. So their cost follows the largest
program and not the pod, and an array for one set of pod devices serves any other of that size.
"""

import threading

from pocketpod.compat import xla

_lock = threading.Lock()
_by_client_size: dict[int, tuple[xla.Device, ...]] = {}


def first(count: int) -> tuple[xla.Device, ...]:
    """Returns `count` devices of one client. The same count always gives the same devices."""
    # A client's size is fixed and each of its devices costs threads, so sizes are powers of two.
    size = 1 << (count - 1).bit_length()
    with _lock:
        if size not in _by_client_size:
            _by_client_size[size] = tuple(xla.make_client(size).devices())
        return _by_client_size[size][:count]
