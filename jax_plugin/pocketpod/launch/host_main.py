"""The entry point of each process that `pocketpod run --hosts` starts.

The script runs inside this module, so that its failure can be reported at once. The exit code would
come too late, because a JAX process that exits first waits for the other hosts.
"""

import faulthandler
import os
import runpy
import signal
import sys
import traceback
from types import TracebackType

from pocketpod.hosts.control_channel import CONTROL_CHANNEL, ScriptFailed, WorkerConfig
from pocketpod.launch import process_tree

STACK_SIGNAL = signal.SIGRTMIN + 7
"""This signal makes a host dump its stack. Scripts have their own uses for better known ones."""
_MAX_SUMMARY_LENGTH = 4000


def main() -> None:
    _, descriptor, kind, *sys.argv = sys.argv
    worker = WorkerConfig.from_pipe(int(descriptor))
    process_tree.die_with_parent()
    CONTROL_CHANNEL.open(worker)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, worker.stacks)
    try:
        _run(is_module=kind == "-m")
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if code % 256 != 0:
            _report_failure(code % 256, f"exited with code {code}")
        raise
    except BaseException as error:
        _report_failure(1, f"raised {_summary(error)}")
        error.__traceback__ = _skip_launcher_frames(error.__traceback__)
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def is_launcher_frame(path: str) -> bool:
    """Returns whether a frame in the file `path` belongs to this wrapper and not to the script."""
    return path in (__file__, runpy.__file__, "<frozen runpy>")


def _run(*, is_module: bool) -> None:
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def _report_failure(code: int, how: str) -> None:
    CONTROL_CHANNEL.has_failed = True
    CONTROL_CHANNEL.send(ScriptFailed(code, how))


def _summary(error: BaseException) -> str:
    """Returns the first line of the error, or all of it if that line ends with a colon."""
    text = next(part for part in traceback.format_exception_only(error) if part[0] != " ")
    first = text.partition("\n")[0]
    return (text.rstrip() if first.endswith(":") else first)[:_MAX_SUMMARY_LENGTH]


def _skip_launcher_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and is_launcher_frame(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


if __name__ == "__main__":
    main()
