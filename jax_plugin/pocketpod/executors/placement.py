"""Where a program runs: in this process alone, across several, or only in others.

An executor decides how a program runs. The placement lends it engine devices, and adds what the
processes need to run it together.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, Self

from pocketpod import _native
from pocketpod.compat import engine_devices, xla
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compiler import locations
from pocketpod.compiler.program import Program
from pocketpod.executors.gloo_connections import Connections
from pocketpod.executors.interface import (
    CompileRequest,
    CrossHostInfo,
    Executable,
    Executor,
    layout_id,
)
from pocketpod.topology import Topology

if TYPE_CHECKING:
    from pocketpod.executors.leader.messages import Messenger
    from pocketpod.executors.leader.remote_arrays import ArrayClient, ArrayServer
    from pocketpod.executors.leader.roles import Role

# These parts of a module differ between hosts that have the same program: its name, and the keys
# and addresses by which it finds the process's Python functions.
_PER_PROCESS = re.compile(
    rb'\Amodule @(?:"(?:[^"\\]|\\.)*"|\S+)'
    rb'|(@(?:CustomSPMDPartitioning|InspectSharding)\b.*?backend_config = )"(?:[^"\\]|\\.)*"'
)


class Peers(Protocol):
    """The other processes of a job. `pocketpod.hosts.job.Job` implements it."""

    connections: Connections
    messenger: "Messenger"
    array_server: "ArrayServer"

    def array_client(self, leader: int) -> "ArrayClient": ...
    def engine_devices(self, device_ids: Sequence[int]) -> tuple[xla.Device, ...]: ...
    def blocking(self, hosts: set[int], what: str) -> AbstractContextManager[None]: ...
    def compiling(self, hosts: set[int], what: str) -> AbstractContextManager[None]: ...
    def relying_on(self, host: int, what: str) -> AbstractContextManager[None]: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Host:
    """This process, as one of several hosts that share the pod."""

    index: int
    owners: Mapping[int, int]
    """Maps each device's id to the index of its host."""
    peers: Peers | None
    """It is None if the other hosts are absent, because this one is rehearsed alone."""

    @classmethod
    def of(cls, pod: Topology, index: int, count: int, peers: Peers | None) -> Self:
        owners = _native.owners_of_devices(len(pod.sites), count)
        return cls(index, dict(zip((site.id for site in pod.sites), owners, strict=True)), peers)


class OneProcess:
    def compile(self, executor: Executor, request: CompileRequest) -> Executable:
        return executor(request)


@dataclasses.dataclass(frozen=True)
class AcrossHosts:
    host: Host
    owners: Sequence[int]
    """The host of each of the program's devices."""

    def compile(self, executor: Executor, request: CompileRequest) -> Executable:
        from pocketpod.executors.leader import callbacks, roles

        program, peers = request.program, self.host.peers
        ids = program.options.device_ids
        if peers:
            program = dataclasses.replace(program, callbacks=self._watched(program, peers))
        role = self._role(program)
        if not peers:
            program = callbacks.leave_uncomputed(program, role.local_positions)

        def devices(count: int) -> tuple[xla.Device, ...]:
            return peers.engine_devices(ids) if peers and count > 1 else engine_devices.first(count)

        request = dataclasses.replace(
            request,
            program=program,
            devices=devices,
            is_follower=isinstance(role, roles.Follower),
        )
        if program.callbacks:
            route = functools.partial(callbacks.route, role.call_back, len(ids))
            request = dataclasses.replace(request, before_fold=route)
        with self._compiling(program, is_leader=isinstance(role, roles.Leader)):
            executable, policy = executor(request), _native.FailurePolicy.AGREED
        if executable.is_folded:
            executable = role.wrap(executable, layout_id((self.host, ids)))
        else:
            assert peers
            executable = _connected(executable, program, peers)
            policy = policy.COMPARE if program.callbacks else policy.ABORT_JOB
        info = CrossHostInfo(cross_host_fingerprint(request.imported), _origin(program), policy)
        return dataclasses.replace(executable, cross_host=info)

    def _compiling(self, program: Program, *, is_leader: bool) -> AbstractContextManager[None]:
        """Followers make no machine code, so they reach the launch long before their leader."""
        if is_leader and self.host.peers:
            return self.host.peers.compiling({*self.owners}, f"the compile of {program.name}")
        return contextlib.nullcontext()

    def _role(self, program: Program) -> "Role":
        """Returns what this host does in a launch if the program is folded."""
        from pocketpod.executors.leader import roles

        index, peers, leader = self.host.index, self.host.peers, min(self.owners)
        if peers is None:
            return roles.Alone(program, index, self.owners)
        if index == leader:
            return roles.Leader(program, self.owners, peers.messenger, peers.array_server)
        client = peers.array_client(leader)
        return roles.Follower(
            program, index, self.owners, peers.messenger, client, peers.relying_on
        )

    def _watched(self, program: Program, peers: Peers) -> list[object]:
        """Returns the callbacks, made to tell the job that they hold up the other hosts."""
        hosts, what = {*self.owners}, f"a callback of {program.name}"

        def call(function: Callable[..., object], *args: object) -> object:
            with peers.blocking(hosts, what):
                return function(*args)

        return [
            dataclasses.replace(each, function=functools.partial(call, each.function))
            if isinstance(each, HostCallback)
            else each
            for each in program.callbacks
        ]


def place(program: Program, host: Host | None) -> OneProcess | AcrossHosts | None:
    """Returns where the program runs, or None if this process has none of its devices."""
    if host is None:
        return OneProcess()
    # An unknown id counts as local, and the plugin rejects it.
    owners = [host.owners.get(i, host.index) for i in program.options.device_ids]
    if {*owners} <= {host.index}:
        return OneProcess()
    return AcrossHosts(host, owners) if host.index in owners else None


def _connected(executable: Executable, program: Program, peers: Peers) -> Executable:
    """Returns an executable of spmd that connects Gloo's groups before its first run."""
    # JAX's programs all have one replica. With more, groups would be numbered in other ways.
    if executable.optimized is None or program.options.replicas > 1:
        return executable
    devices = peers.engine_devices(program.options.device_ids)
    runner = peers.connections.before(executable.runner, executable.optimized.proto(), devices)
    return dataclasses.replace(executable, runner=runner)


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
