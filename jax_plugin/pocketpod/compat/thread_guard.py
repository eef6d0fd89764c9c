"""`jax.thread_guard`, for programs that span hosts.

jaxlib's own would also see the engine start each program, which it does from a worker's thread.
"""

import threading
from collections.abc import Callable

from jax._src.lib import guard_lib

from pocketpod.compat import registry
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.errors import error


class ThreadGuard:
    def __init__(self) -> None:
        self._owner: threading.Thread | None = None

    def hooks(self) -> list[Hook]:
        def update(original: Callable[[bool], None], *args: bool) -> None:
            (is_on,) = args
            if not registry.is_selected():
                return original(is_on)
            if is_on and self._is_anothers():
                raise error(
                    "FAILED_PRECONDITION",
                    "Nested thread guards in different threads are not supported.",
                )
            self._owner = threading.current_thread() if is_on else None
            return None

        return [wrap(guard_lib, "update_thread_guard_global_state", update)]

    def check(self) -> None:
        owner = self._owner
        if owner is not None and owner is not threading.current_thread():
            raise error(
                "FAILED_PRECONDITION",
                f"The thread {threading.current_thread().name} called a program that spans hosts, "
                f"and a thread guard was set in {owner.name}.",
            )

    def _is_anothers(self) -> bool:
        return self._owner not in (None, threading.current_thread())
