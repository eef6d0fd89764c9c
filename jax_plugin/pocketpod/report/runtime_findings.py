"""Findings about what a script does, which no single program shows."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from pocketpod import _native, config, dtypes
from pocketpod.analysis import sources
from pocketpod.analysis.findings import NOTABLE_HBM_FRACTION, Finding, hbm
from pocketpod.analysis.text import array_type, counted
from pocketpod.compat import live_arrays, xla
from pocketpod.compat.observation import CompileEvent

_MANY_COMPILES = 10
_MAX_CHANGES_NAMED = 3


@dataclasses.dataclass
class _CompileHistory:
    latest: CompileEvent
    compiles: int = 1
    changes: dict[str, tuple[int, str, str]] = dataclasses.field(default_factory=dict)
    """For each part of the signature: how often it has changed, and its last old and new value."""

    def add(self, request: CompileEvent) -> None:
        before, after = self.latest.signature, request.signature
        for what in before.keys() | after.keys():
            if before.get(what) != after.get(what):
                times = self.changes.get(what, (0,))[0] + 1
                self.changes[what] = times, before.get(what, "none"), after.get(what, "none")
        self.latest, self.compiles = request, self.compiles + 1


class RuntimeFindings:
    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], _CompileHistory] = {}
        self._reads: dict[str, Finding] = {}

    def record_compile(self, request: CompileEvent) -> list[Finding]:
        """Records a compile, and returns a finding if that brings the function to the threshold."""
        key = request.function, request.defined_at
        if history := self._histories.get(key):
            history.add(request)
            return [_recompiles(history)] if history.compiles == _MANY_COMPILES else []
        if is_user_code(request):
            self._histories[key] = _CompileHistory(request)
        return []

    def record_spanning_read(self, x: jax.Array, hosts: int, *, is_constant: bool) -> list[Finding]:
        """Records a read that spans hosts, and returns a finding unless its line has one."""
        source = sources.innermost([*xla.user_frames()])
        if source in self._reads:
            return []
        what = f"{array_type(dtypes.name(x.dtype), x.shape)} ({_native.format_bytes(x.nbytes)})"
        remedy = (
            "A jitted function closes over it; pass it as an argument."
            if is_constant
            else "Replicate it first, as with multihost_utils.process_allgather(x, tiled=True), or "
            "read its addressable_shards."
        )
        self._reads[source] = Finding(
            "multi-host-read",
            f"{what} is read in one process. On the pod it is split over {hosts:,} hosts, and that "
            f"read fails. {remedy}",
            source,
            x.nbytes,
            source,
        )
        return [self._reads[source]]

    def findings(self) -> list[Finding]:
        repeated = (each for each in self._histories.values() if each.compiles >= _MANY_COMPILES)
        return [*self._reads.values(), *map(_recompiles, repeated)]


def is_user_code(request: CompileEvent) -> bool:
    """Returns False for JAX's own functions, and for a library's that only libraries call."""
    is_internal = all(map(sources.is_installed, (request.defined_at, request.called_at)))
    return bool(request.defined_at) and not is_internal


def replicated_arrays(hbm_bytes: int) -> Iterator[Finding]:
    """Yields findings for large replicated live arrays, even those that no program touches."""
    arrays: list[Any] = jax.live_arrays(config.PLATFORM)
    for x in arrays:
        devices, dtype = x.sharding.num_devices, dtypes.name(x.dtype)
        if devices > 1 and x.sharding.is_fully_replicated and x.sharding.memory_kind == "device":
            size, *_ = _native.lay_out_on_chip(dtype, x.shape, ())
            if size > NOTABLE_HBM_FRACTION * hbm_bytes:
                source = sources.innermost(live_arrays.frames(x))
                yield hbm.replicated_array(
                    array_type(dtype, x.shape), "", size, devices, hbm_bytes, source
                )


def _recompiles(history: _CompileHistory) -> Finding:
    latest = history.latest
    cause = (
        f"{_changes(history.changes)}. Pad arrays to a few fixed shapes, and pass values that vary "
        "as arrays and not as static arguments."
        if history.changes
        else "Its arguments are alike each time, so the function or something static in them is "
        "made anew. Define and jit it once, outside the loop."
    )
    return Finding(
        "recompile",
        f"{latest.function} was compiled {history.compiles:,} times. {cause}",
        latest.called_at or latest.defined_at,
        subject=f"{latest.function} at {latest.defined_at}",
    )


def _changes(changes: Mapping[str, tuple[int, str, str]]) -> str:
    ranked = sorted(changes.items(), key=lambda each: (-each[1][0], each[0]))
    named = [
        f"{what} ({counted(times, 'time')}, most recently from {before} to {after})"
        for what, (times, before, after) in ranked[:_MAX_CHANGES_NAMED]
    ]
    more = f"; and {len(ranked) - len(named):,} more" if len(ranked) > len(named) else ""
    return f"What changed: {'; '.join(named)}{more}"
