"""Programs with devices of other hosts."""

import dataclasses
import hashlib
import re
from typing import TYPE_CHECKING

from pocketpod.compat import xla
from pocketpod.engine import locations, spmd
from pocketpod.engine.devices import Devices
from pocketpod.engine.runner import Prepared
from pocketpod.engine.serialization import Compiled
from pocketpod.engine.source import Source

if TYPE_CHECKING:
    from pocketpod.hosts.job import Job

# A module's name, and the keys and addresses by which it finds this process's Python functions.
_RIGHTLY_DIFFERENT = re.compile(
    rb'\Amodule @(?:"(?:[^"\\]|\\.)*"|\S+)'
    rb'|(@(?:CustomSPMDPartitioning|InspectSharding)\b.*?backend_config = )"(?:[^"\\]|\\.)*"'
)


def prepare(source: Source, devices: Devices, job: "Job", stored: Compiled | None) -> Prepared:
    fingerprint, origin = joint_fingerprint(source), _origin(source)
    program = spmd.prepare(source, devices, stored, job.engine_devices(source.device_ids))
    described = dataclasses.replace(
        program.description,
        joint_fingerprint=fingerprint,
        origin=origin,
        calls_back=bool(source.callbacks),
    )
    return dataclasses.replace(program, description=described)


def joint_fingerprint(source: Source) -> str:
    """Equal on all hosts that have the same program for the same devices."""
    text = _RIGHTLY_DIFFERENT.sub(rb"\1", xla.module_text(source.module))
    return hashlib.sha256(b"".join((text, source.assignment, source.overrides))).hexdigest()


def call_site() -> str:
    return _as_clause("called", xla.user_line())


def _origin(source: Source) -> str:
    lines = (locations.line_of(op.location) for op in xla.main_ops(source.module))
    return _as_clause("traced", next(filter(None, lines), None))


def _as_clause(verb: str, line: tuple[str, int] | None) -> str:
    text = f", {verb} at {line[0]}:{line[1]}" if line else ""
    return text.encode(errors="backslashreplace").decode()
