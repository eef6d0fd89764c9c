"""The threads on which JAX's TPU interpreter runs the cores of a chip."""

import threading
import types
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax


def run_to_end(original: Callable[..., None], *args: object) -> None:
    """Runs one core's program, and waits for its callbacks as the cpu backend would."""
    original(*args)
    jax.effects_barrier()


def with_daemons(_futures: types.ModuleType) -> object:
    """Returns what the interpreter gets in place of `concurrent.futures`."""
    return types.SimpleNamespace(ThreadPoolExecutor=lambda max_workers: _DaemonExecutor())


class _DaemonExecutor(futures.Executor):
    """Runs each core on a thread that Python's exit does not wait for, since it may be stuck."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: futures.Future[object] = futures.Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
