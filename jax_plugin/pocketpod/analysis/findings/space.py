"""Findings about what fills HBM."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

from pocketpod._native import format_bytes
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.device_module import ArraySpec
from pocketpod.analysis.findings import NOTABLE_SHARE, Finding
from pocketpod.analysis.memory import liveness, usage
from pocketpod.analysis.text import array_type

_TIGHT = 0.1
# Each takes another estimate of the temporaries.
_MOST_DONATIONS_TRIED = 6


def find(program: AnalysisContext) -> Iterator[Finding]:
    use = program.memory
    if use.limit_bytes:
        yield from tightness(program.estimate.name, use.total_bytes, use.limit_bytes, program.line)
    if use.total_bytes > NOTABLE_SHARE * program.hbm_bytes:
        yield from _replicated_arrays(program)
        yield from _missed_donations(program)
        yield from _padding(program)


def tightness(subject: str, needed: int, limit: int, source: str) -> Iterator[Finding]:
    if abs(needed - limit) <= _TIGHT * limit:
        yield Finding(
            "memory-tight",
            f"{subject} needs an estimated {format_bytes(needed)} of {format_bytes(limit)} "
            f"({needed / limit:.0%}), which is too close to say whether it fits on the pod. Make "
            "room by sharding or donating more, with jax.checkpoint, or with a smaller batch.",
            source,
            needed,
            subject,
        )


def replication(
    kind: str, name: str, size: int, devices: int, hbm_bytes: int, source: str
) -> Finding:
    """`kind` is the array's type."""
    subject = f"{kind} {name}".strip()
    return Finding(
        "replicated-array",
        f"{subject} is replicated on all {devices:,} devices, and takes {format_bytes(size)} of "
        f"each ({size / hbm_bytes:.1%} of HBM). Give it a sharding where it is made, such as with "
        "out_shardings, along a dimension that the mesh axis divides.",
        source,
        size,
        kind,
    )


def _replicated_arrays(program: AnalysisContext) -> Iterator[Finding]:
    """One finding for the arrays of one type."""
    view, block, devices = program.estimate.view, program.entry.block, len(program.device_ids)
    for ports, values in (
        (view.parameters, block.parameters),
        (view.results, block.results),
    ):
        alike = collections.defaultdict(list)
        for port, value in zip(ports, values, strict=True):
            is_whole = devices > 1 and port.shape.dims == port.global_dims
            is_large = port.shape.bytes_on_chip > NOTABLE_SHARE * program.hbm_bytes
            if is_whole and is_large and port.memory_kind == "device":
                alike[array_type(port.shape.element_type, port.global_dims)].append((port, value))
        for kind, ((port, value), *others) in alike.items():
            more = f", like {len(others)} more of that type," if others else ""
            size, line = port.shape.bytes_on_chip, program.line_near(value, program.entry)
            yield replication(kind, port.name + more, size, devices, program.hbm_bytes, line)


def _missed_donations(program: AnalysisContext) -> Iterator[Finding]:
    view = program.estimate.view
    parameters, results = view.parameters, view.results
    donations, temporaries = dict(view.donations), program.memory.temp_bytes
    notable, tries = NOTABLE_SHARE * program.hbm_bytes, 0
    for name, leaves in _arguments(parameters).items():
        more = _pairs(leaves, parameters, results, donations)
        shared = sum(parameters[i].shape.bytes_on_chip for i in more.values())
        if shared <= notable or (tries := tries + 1) > _MOST_DONATIONS_TRIED:
            continue
        peak = liveness.usage(program.entry.block, donations | more, usage.on_host(parameters))
        if (saved := shared + temporaries - peak.bytes) > notable:
            donations, temporaries = donations | more, peak.bytes
            yield Finding(
                "not-donated",
                f"Donating the argument {name} of {program.estimate.name} would save about "
                f"{format_bytes(saved)} ({saved / program.hbm_bytes:.1%} of HBM). If it is not "
                "used after the call, name it in jax.jit's donate_argnums or donate_argnames.",
                program.line,
                saved,
                f"{name} of {program.estimate.name}",
            )


def _arguments(parameters: Sequence[ArraySpec]) -> dict[str, list[int]]:
    """Each with its leaves, the largest first."""
    leaves = collections.defaultdict(list)
    for i, port in enumerate(parameters):
        leaves[re.split(r"[.\[]", port.name)[0]].append(i)

    def size(name: str) -> int:
        return sum(parameters[i].shape.bytes for i in leaves[name])

    return {name: leaves[name] for name in sorted(leaves, key=size, reverse=True)}


def _pairs(
    leaves: Sequence[int],
    parameters: Sequence[ArraySpec],
    results: Sequence[ArraySpec],
    donations: dict[int, int],
) -> dict[int, int]:
    """The leaf whose place each result would take. Like JAX, this goes by type and then order."""
    free: dict[object, collections.deque[int]] = collections.defaultdict(collections.deque)
    for i, port in enumerate(results):
        if i not in donations and port.memory_kind == "device":
            free[port.shape, port.memory_kind].append(i)
    donated = set(donations.values())
    places = ((i, free[parameters[i].shape, parameters[i].memory_kind]) for i in leaves)
    return {waiting.popleft(): i for i, waiting in places if waiting and i not in donated}


def _padding(program: AnalysisContext) -> Iterator[Finding]:
    wasted, worst = program.memory.padding_bytes, program.memory.most_padded
    if worst and wasted > NOTABLE_SHARE * program.hbm_bytes:
        factor = worst.bytes / max(worst.bytes - worst.padding_bytes, 1)
        yield Finding(
            "padding",
            f"Tile padding wastes {format_bytes(wasted)} in {program.estimate.name} "
            f"({wasted / program.hbm_bytes:.1%} of HBM), most of all in the {worst.kind} "
            f"{array_type(worst.dtype, worst.shape)} {worst.name}, which takes "
            f"{math.ceil(10 * factor) / 10:g} times its size. Reshape so that a device's part has "
            "one dimension that is a multiple of 128, and another of 8.",
            worst.source or program.line,
            wasted,
            array_type(worst.dtype, worst.shape),
        )
