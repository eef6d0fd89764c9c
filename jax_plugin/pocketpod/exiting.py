"""Finishes the report and shuts the plugin down, in whichever way the process ends."""

import atexit
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from pocketpod import _native, forking, os_hooks, shared_modules
from pocketpod.compat import coordination, effects
from pocketpod.hosts.control_channel import CONTROL_CHANNEL
from pocketpod.hosts.membership import Membership
from pocketpod.report.recorder import Recorder

_GRACE_AFTER_CTRL_C_SECONDS = 1.0
_POLL_MILLISECONDS = 50


def prepare(plugin: _native.Plugin, recorder: Recorder, membership: Membership) -> None:
    """Registers what is to happen at an ordinary exit, at `os._exit` and at an exec."""
    # Other exit handlers may still use JAX, and most run after ours. Python drops the handlers'
    # arguments only when all have run, so `_Shutdown.__del__` comes last.
    atexit.register(_Shutdown.begin, _Shutdown(plugin, recorder, membership))

    def exit_now(original: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            if status % 256:
                recorder.finish(SystemExit(status))
            else:
                status = recorder.finish(None)
                membership.leave_before_abrupt_exit()
        finally:
            original(status)

    def execute(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        recorder.flush()
        return original(*args, **kwargs)

    os_hooks.wrap("_exit", exit_now)
    os_hooks.wrap("execv", execute)
    os_hooks.wrap("execve", execute)


class _Shutdown:
    """Lets the launches in flight end, since they would crash an interpreter that is half gone.

    After Ctrl-C it waits only briefly, and then ends the process as Python would.
    """

    def __init__(self, plugin: _native.Plugin, recorder: Recorder, membership: Membership) -> None:
        self._plugin, self._recorder, self._membership = plugin, recorder, membership
        self._pid = forking.process_id()
        self._deadline: float | None = None

    def begin(self) -> None:
        """Runs before JAX's exit handlers, which would wait without end for a stuck callback."""
        if forking.process_id() != self._pid:
            return
        self._plugin.clock().stop()
        error = getattr(sys, "last_value", None)
        if code := self._recorder.finish(error if _has_ended_script() else None):
            _native.override_zero_exit_code(code)
        if _is_ctrl_c(error):
            self._deadline = time.monotonic() + _GRACE_AFTER_CTRL_C_SECONDS
        try:
            while not _native.await_callbacks(_POLL_MILLISECONDS):
                if self._is_overdue():
                    effects.abandon()
                    break
        except KeyboardInterrupt:
            self._deadline = time.monotonic()
            effects.abandon()

    def __del__(self) -> None:
        if forking.process_id() != self._pid:
            return  # A forked child has the launches but not the threads that would end them.
        try:
            # JAX's exit handler does not get this far if a program with effects has failed.
            coordination.shutdown_if_shared()
            while not self._plugin.shutdown(_POLL_MILLISECONDS, self._deadline is not None):
                if self._is_overdue():
                    _die_of_sigint()
            self._membership.close()
            shared_modules.prepare_teardown()
        except KeyboardInterrupt:
            _die_of_sigint()

    def _is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline


def _has_ended_script() -> bool:
    """Returns whether `sys.last_value` is an exception that has ended the script.

    Prompts, notebooks and pytest also keep an exception there for the debugger, and then go on.
    """
    if CONTROL_CHANNEL.has_failed:
        return True
    if (trace := getattr(sys, "last_traceback", None)) is None:
        return False
    frame, code = trace.tb_frame, trace.tb_frame.f_code
    is_outermost = frame.f_back is None and code.co_name in ("<module>", "_run_module_as_main")
    is_at_prompt = hasattr(sys, "ps1") and code.co_filename.startswith("<stdin")
    return is_outermost and not is_at_prompt


def _is_ctrl_c(error: BaseException | None) -> bool:
    """Also knows the error with which a wait inside jaxlib ends, before any KeyboardInterrupt."""
    return isinstance(error, KeyboardInterrupt) or "CANCELLED: Interrupted." in str(error)


def _die_of_sigint() -> None:
    """Ends as Python does after Ctrl-C, without waiting for a program that cannot be stopped."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
