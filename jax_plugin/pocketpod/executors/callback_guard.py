"""Keeps a callback that raises from stranding a program's other devices.

XLA:CPU stops only the device whose callback failed. The others would hang in the next collective.
So the program is left to run to its end on zeros, without calling anything more, and fails then.
On one device, the guard serves only to give a failed assertion its own message.
"""

import dataclasses
import functools
import operator
import threading
import traceback
from collections.abc import Sequence

import jax

from pocketpod.compat.callbacks import HostCallback
from pocketpod.compiler.passes.lower_runtime_asserts import RuntimeAssertError
from pocketpod.errors import Code, error
from pocketpod.executors.interface import Runner

# A loop that only a callback can end would go on for ever.
_MAX_SKIPPED_CALLS = 100_000


class CallbackGuard:
    """Guards the callbacks of one program."""

    def __init__(self) -> None:
        self._one_run_at_a_time = threading.RLock()
        self._failure: tuple[Code, str] | None = None
        self._skipped = 0

    def guard_callbacks(self, callbacks: Sequence[object]) -> list[object]:
        return [
            functools.partial(self._call, each) if isinstance(each, HostCallback) else each
            for each in callbacks
        ]

    def guard_runner(self, runner: Runner) -> Runner:
        """Returns a runner whose `start` waits for the run's end, and raises if a callback did."""

        def start(arguments: list[jax.Array], _with_token: bool) -> tuple[object, list[jax.Array]]:
            with self._one_run_at_a_time:
                self._failure, self._skipped = None, 0
                run = runner.start(arguments, True)
                token = runner.take_token(run)
                runner.wait(token)
                if self._failure is not None:
                    raise error(*self._failure)
                return token, runner.take_results(run)

        return dataclasses.replace(
            runner,
            start=start,
            take_token=operator.itemgetter(0),
            take_results=operator.itemgetter(1),
        )

    def _call(self, callback: HostCallback, *args: object) -> object:
        if self._failure is None:
            try:
                return callback(*args)
            except RuntimeAssertError as cause:
                self._failure = "INVALID_ARGUMENT", str(cause)
            except BaseException:
                self._failure = "INTERNAL", f"A callback raised: {traceback.format_exc()}"
        self._skipped += 1
        if self._failure and self._skipped > _MAX_SKIPPED_CALLS:
            raise RuntimeError(self._failure[1])
        return callback.zeros(*args)
