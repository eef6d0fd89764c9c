"""The entry point of each process that `pocketpod run --hosts` starts.

The script runs inside this module, so that its failure can be reported at once. The exit code would
come too late, because a JAX process that exits first waits for the other hosts.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType

from pocketpod.hosts import control_channel
from pocketpod.hosts.control_channel import CONTROL_CHANNEL, HostFolder, Started, WorkerConfig
from pocketpod.launch import leading_imports, process_tree, template

_MAX_STEPS = "_POCKETPOD_SHARED_STEPS"
"""In a process that has started afresh, this variable says how many steps its hosts can share."""


def main() -> None:
    _, configs, kind, *sys.argv = sys.argv
    max_steps = int(os.environ.pop(_MAX_STEPS, sys.maxsize))
    workers = control_channel.read_configs(int(configs))
    _set_inheritable(int(configs), workers, is_inheritable=False)
    if kind != "-m" and not sys.flags.safe_path:
        sys.path[0] = "" if kind == "-c" else os.path.dirname(os.path.realpath(sys.argv[0]))
    environment = dict(os.environ)
    _attach(workers[0])
    try:
        is_module, is_shared = kind == "-m", len(workers) > 1 and kind != "-c"
        steps = leading_imports.of_program(sys.argv[0], is_module=is_module) if is_shared else []
        _attach(template.fork_hosts(workers, steps[:max_steps]))
    except template.UnshareableError as error:
        # Nothing of the script has run, so this starts afresh and leaves that step to the hosts.
        _set_inheritable(int(configs), workers, is_inheritable=True)
        environment[_MAX_STEPS] = str(error.step)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    os.close(int(configs))
    try:
        _run(kind)
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if code % 256 != 0:
            CONTROL_CHANNEL.report_failure(code % 256, f"exited with code {code}")
        raise
    except BaseException as error:
        CONTROL_CHANNEL.report_exception(error)
        error.__traceback__ = _skip_launcher_frames(error.__traceback__)
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def command(configs: int, python: Sequence[str], program: Sequence[str]) -> list[str]:
    """Returns the command that starts a host for each config in the file with that descriptor."""
    return [*python, "-u", "-m", __spec__.name, str(configs), *program]


def is_launcher_frame(path: str) -> bool:
    """Returns whether a frame in the file `path` belongs to this wrapper and not to the script."""
    return path in (__file__, runpy.__file__, "<frozen runpy>")


def _set_inheritable(
    configs: int, workers: Sequence[WorkerConfig], *, is_inheritable: bool
) -> None:
    for descriptor in (configs, *(each for worker in workers for each in worker.descriptors)):
        os.set_inheritable(descriptor, is_inheritable)


def _attach(worker: WorkerConfig) -> None:
    process_tree.die_with_parent()
    CONTROL_CHANNEL.attach(worker)
    folder = HostFolder.of(worker.scratch, worker.index).path
    if folder.exists() and "jax" not in sys.modules:  # A tool may only start the host's Python.
        os.environ[control_channel.HOST_VARIABLE] = str(folder)
    CONTROL_CHANNEL.send(Started(os.getpid()))


def _run(kind: str) -> None:
    """Runs the script in a `__main__` that stays, so that Python finalizes its globals at exit.

    runpy's public functions drop that module, and a file that it has left open may lose its data.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path, run_as_main = os.path.abspath(sys.argv[0]), vars(runpy)["_run_module_as_main"]
    if kind == "-m":
        run_as_main(sys.argv[0])
    elif kind == "-c":
        source, sys.argv[0] = sys.argv[0], kind
        exec(compile(source, "<string>", "exec", dont_inherit=True), vars(main))
    elif pkgutil.get_importer(path):  # It is a folder or an archive.
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        main.__file__ = path
        exec(code, vars(main))


def _skip_launcher_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and is_launcher_frame(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


if __name__ == "__main__":
    main()
