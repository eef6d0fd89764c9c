"""Where a program runs: in this process alone, across several, or only in others.

An executor decides how a program runs. The placement lends it engine devices, and adds what the
processes need to run it together.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pocketpod.compat import xla
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compiler import locations
from pocketpod.compiler.program import Program
from pocketpod.executors.gloo_connections import Connections
from pocketpod.executors.interface import CompileRequest, CrossHostInfo, Executable, Executor

# These parts of a module differ between hosts that have the same program: its name, and the keys
# and addresses by which it finds the process's Python functions.
_PER_PROCESS = re.compile(
    rb'\Amodule @(?:"(?:[^"\\]|\\.)*"|\S+)'
    rb'|(@(?:CustomSPMDPartitioning|InspectSharding)\b.*?backend_config = )"(?:[^"\\]|\\.)*"'
)


class Job(Protocol):
    """Several processes that share the pod. `pocketpod.hosts.job.Job` implements it."""

    index: int
    """This process's index in the job."""
    connections: Connections

    def hosts_of(self, device_ids: Sequence[int]) -> set[int]: ...
    def engine_devices(self, device_ids: Sequence[int]) -> tuple[xla.Device, ...]: ...
    def blocking(self, hosts: set[int], what: str) -> AbstractContextManager[None]: ...


class OneProcess:
    spans_hosts = False

    def compile(self, executor: Executor, request: CompileRequest) -> Executable:
        return executor(request)


@dataclasses.dataclass(frozen=True)
class AcrossHosts:
    job: Job
    spans_hosts = True

    def compile(self, executor: Executor, request: CompileRequest) -> Executable:
        program = request.program
        devices = self.job.engine_devices(program.options.device_ids)
        watched = dataclasses.replace(program, callbacks=self._watched_callbacks(program))
        executable = executor(
            dataclasses.replace(request, program=watched, devices=lambda _: devices)
        )
        runner = executable.runner
        # JAX's programs all have one replica. With more, groups would be numbered in other ways.
        if executable.optimized and program.options.replicas == 1:
            runner = self.job.connections.before(runner, executable.optimized.proto(), devices)
        fingerprint = cross_host_fingerprint(request.imported)
        info = CrossHostInfo(fingerprint, _origin(program), bool(program.callbacks))
        return dataclasses.replace(executable, runner=runner, cross_host=info)

    def _watched_callbacks(self, program: Program) -> list[object]:
        """Returns the callbacks, made to tell the job that they hold up the other hosts."""
        job, what = self.job, f"a callback of {program.name}"
        hosts = job.hosts_of(program.options.device_ids)

        def call(function: Callable[..., object], *args: object) -> object:
            with job.blocking(hosts, what):
                return function(*args)

        return [
            dataclasses.replace(each, function=functools.partial(call, each.function))
            if isinstance(each, HostCallback)
            else each
            for each in program.callbacks
        ]


def place(program: Program, job: Job | None) -> OneProcess | AcrossHosts | None:
    """Returns where the program runs, or None if this process has none of its devices."""
    if job is None or (hosts := job.hosts_of(program.options.device_ids)) <= {job.index}:
        return OneProcess()
    return AcrossHosts(job) if job.index in hosts else None


def cross_host_fingerprint(program: Program) -> str:
    """Returns a hash that is equal on all hosts that have this program for these devices."""
    return program.fingerprint_of(_PER_PROCESS.sub(rb"\1", program.text))


def call_site() -> str:
    """Returns where the user's code on this thread is, as in ", called at train.py:52"."""
    return _as_clause("called", xla.user_line())


def _origin(program: Program) -> str:
    lines = (locations.line_of(op.location) for op in xla.main_ops(program.module))
    return _as_clause("traced", next(filter(None, lines), None))


def _as_clause(verb: str, line: tuple[str, int] | None) -> str:
    text = f", {verb} at {line[0]}:{line[1]}" if line else ""
    return text.encode(errors="backslashreplace").decode()
