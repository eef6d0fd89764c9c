"""Programs with devices of other hosts."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pocketpod import hlo
from pocketpod.compat import xla
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compiler import locations
from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.executors import spmd
from pocketpod.executors.devices import Devices
from pocketpod.executors.gloo_connections import Connections
from pocketpod.executors.runner import Prepared

# A module's name, and the keys and addresses by which it finds this process's Python functions.
_RIGHTLY_DIFFERENT = re.compile(
    rb'\Amodule @(?:"(?:[^"\\]|\\.)*"|\S+)'
    rb'|(@(?:CustomSPMDPartitioning|InspectSharding)\b.*?backend_config = )"(?:[^"\\]|\\.)*"'
)


class Job(Protocol):
    """Several processes that share the pod."""

    index: int
    """This one's."""
    connections: Connections

    def hosts_of(self, device_ids: Sequence[int]) -> set[int]: ...
    def engine_devices(self, device_ids: Sequence[int]) -> tuple[xla.Device, ...]: ...
    def holding_up(self, hosts: set[int], what: str) -> AbstractContextManager[None]: ...


def prepare(source: Program, devices: Devices, job: Job, stored: Compiled | None) -> Prepared:
    fingerprint, origin = cross_host_fingerprint(source), _origin(source)
    ours = job.engine_devices(source.device_ids)
    watched = dataclasses.replace(source, callbacks=_watched(source, job))
    program = spmd.prepare(watched, devices, stored, ours)
    runner = program.executor.runner
    if source.replicas == 1:  # As JAX's all are. Groups would be numbered in other ways.
        module = hlo.from_config(program.description.hlo_module_with_config)
        runner = job.connections.before(runner, module, ours)
    described = dataclasses.replace(
        program.description,
        cross_host_fingerprint=fingerprint,
        origin=origin,
        has_callbacks=bool(source.callbacks),
    )
    return Prepared(
        described, dataclasses.replace(program.executor, runner=runner), program.compiled
    )


def _watched(source: Program, job: Job) -> list[object]:
    """Its callbacks, made to tell the job that they are holding up the program's other hosts."""
    hosts, what = job.hosts_of(source.device_ids), f"a callback of {source.name}"

    def call(function: Callable[..., object], *args: object) -> object:
        with job.holding_up(hosts, what):
            return function(*args)

    return [
        dataclasses.replace(each, function=functools.partial(call, each.function))
        if isinstance(each, HostCallback)
        else each
        for each in source.callbacks
    ]


def cross_host_fingerprint(source: Program) -> str:
    """Equal on all hosts that have the same program for the same devices."""
    text = _RIGHTLY_DIFFERENT.sub(rb"\1", xla.module_text(source.module))
    return hashlib.sha256(b"".join((text, source.assignment, source.overrides))).hexdigest()


def call_site() -> str:
    return _as_clause("called", xla.user_line())


def _origin(source: Program) -> str:
    lines = (locations.line_of(op.location) for op in xla.main_ops(source.module))
    return _as_clause("traced", next(filter(None, lines), None))


def _as_clause(verb: str, line: tuple[str, int] | None) -> str:
    text = f", {verb} at {line[0]}:{line[1]}" if line else ""
    return text.encode(errors="backslashreplace").decode()
