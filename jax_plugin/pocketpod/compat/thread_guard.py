"""`jax.thread_guard`, for programs that span hosts.

jaxlib's own would also see the engine start each program, which it does from a worker's thread.
"""

import threading
from collections.abc import Callable

from pocketpod.compat import registry
from pocketpod.compat.context import HookContext
from pocketpod.errors import error


class ThreadGuard:
    def __init__(self) -> None:
        self._owner: threading.Thread | None = None

    def set(self, is_on: bool) -> None:
        if is_on and self._owner not in (None, threading.current_thread()):
            raise error(
                "FAILED_PRECONDITION",
                "Nested thread guards in different threads are not supported.",
            )
        self._owner = threading.current_thread() if is_on else None

    def check(self) -> None:
        owner = self._owner
        if owner is not None and owner is not threading.current_thread():
            raise error(
                "FAILED_PRECONDITION",
                f"The thread {threading.current_thread().name} called a program that spans hosts, "
                f"and a thread guard was set in {owner.name}.",
            )


def update(context: HookContext, original: Callable[[bool], None], *args: bool) -> None:
    (context.thread_guard.set if registry.is_selected() else original)(*args)
