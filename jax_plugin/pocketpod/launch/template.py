"""Imports a script's libraries once, and forks hosts that share them.

Importing JAX takes a process a CPU second and 90 MB, and a trainer's other libraries take more.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from pocketpod import forking, shared_modules, version
from pocketpod.hosts.control_channel import WorkerConfig
from pocketpod.launch import leading_imports

# A host that uses JAX would import these later.
_LATER_IMPORTS = (
    "encodings.idna",
    "jax.experimental.multihost_utils",
    "pocketpod.compat.colocated",
    "pocketpod.compat.uploads",
    "pocketpod.executors.dry",
    "pocketpod.executors.leader.callbacks",
    "pocketpod.executors.leader.roles",
    "pocketpod.executors.spmd",
    "pocketpod.hosts.job",
)


class UnshareableError(Exception):
    """A step has left this process unfit to be forked. Those before it were harmless."""

    def __init__(self, step: int) -> None:
        self.step = step


def fork_hosts(
    workers: Sequence[WorkerConfig], steps: Sequence[leading_imports.Step]
) -> WorkerConfig:
    """Runs the steps, and returns in one process for each of `workers`, with its own config.

    This process stays the first. The others become children of the launcher.
    """
    with forking.template():
        gc.disable()
        _run(steps)
        if "pocketpod.activation" in sys.modules:
            _warm_up()
            shared_modules.freeze()
        gc.enable()
        own = (_fork(workers[1:]) if workers[1:] else None) or workers[0]
    for worker in workers:
        for descriptor in worker.descriptors:
            if worker is not own or descriptor in (own.stdout, own.stderr):
                os.close(descriptor)
    return own


def _run(steps: Sequence[leading_imports.Step]) -> None:
    descriptors = _listed("fd")
    for index, step in enumerate(steps):
        try:
            step.run()
        except BaseException:
            raise UnshareableError(index) from None
        # A fork has no other thread, and would share the position in a file.
        if _has_other_threads() or _listed("fd") > descriptors:
            raise UnshareableError(index)


def _warm_up() -> None:
    """Does once what every host would do at its first use of the pod."""
    from pocketpod.compat import xla

    for name in _LATER_IMPORTS:
        __import__(name)
    version.build()
    xla.from_bytecode(b"")  # The first MLIR context imports the bindings of all dialects.


def _listed(folder: str) -> int:
    return len(os.listdir(f"/proc/self/{folder}"))


def _has_other_threads() -> bool:
    if _listed("task") > 1:
        # OpenBLAS stops its threads for a fork, and starts them again when it needs them.
        if (child := os.fork()) == 0:
            _vanish()
        os.waitpid(child, 0)
    return _listed("task") > 1


def _fork(workers: Sequence[WorkerConfig]) -> WorkerConfig | None:
    """Returns the config in each new host, and None in this process."""
    read_end, write_end = os.pipe()
    if middle := os.fork():
        # The launcher is a subreaper, so it adopts the hosts once the process between has ended.
        os.waitpid(middle, 0)
        os.close(write_end)
        os.close(read_end)
        return None
    try:
        own = next((worker for worker in workers if os.fork() == 0), None)
    except OSError as error:
        print(f"pocketpod: A host cannot be started: {error}", file=sys.stderr)
        own = None
    if own is None:
        _vanish()
    os.close(write_end)
    os.read(read_end, 1)
    os.close(read_end)
    _become(own)
    return own


def _vanish() -> NoReturn:
    """Ends this process at once. Even `os._exit` would finish the report."""
    signal.raise_signal(signal.SIGKILL)
    raise AssertionError


def _become(worker: WorkerConfig) -> None:
    """Gives a new host what two processes must not have in common."""
    with open(os.devnull) as null:
        for source, stream in ((null.fileno(), 0), (worker.stdout, 1), (worker.stderr, 2)):
            os.dup2(source, stream)
    multiprocessing.current_process().authkey = os.urandom(32)
    if random := sys.modules.get("numpy.random"):
        random.seed()
