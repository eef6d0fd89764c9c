"""pocketpod's collectives against the TPU compiler's, and their times against published ones."""

import argparse
import collections
import csv
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import PartitionSpec as P

import pocketpod
from benchmarks.models import PROGRAMS
from pocketpod.analysis.text import format_seconds
from pocketpod.analysis.timing.collectives import Collective
from pocketpod.report.display import Analysis

_DATA = Path(__file__).parents[1] / "tests" / "data"
_OPS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "all-gather": lambda x: jax.lax.all_gather(x, "group", tiled=True),
    "all-reduce": lambda x: jax.lax.psum(x, "group"),
}


@dataclasses.dataclass(frozen=True)
class Timing:
    case: str
    estimate: float
    published: float

    @property
    def error(self) -> float:
        return self.estimate / self.published - 1


def mesh_along(axes: str, topology: str, slices: int = 1) -> jax.sharding.Mesh:
    """Returns a mesh whose axis "group" runs along `axes`: x, y, z, s for slices, c for cores."""
    devices = topologies.get_topology_desc(topology, "pocketpod", num_slices=slices).devices

    def place(device: Any, names: Sequence[str]) -> tuple[int, ...]:
        numbers = (*device.coords, getattr(device, "slice_index", 0), device.core_on_chip)
        return tuple(numbers["xyzsc".index(name)] for name in names)

    others = [name for name in "xyzsc" if name not in axes]
    ordered = sorted(devices, key=lambda device: place(device, [*others, *axes]))
    size = len({place(device, axes) for device in devices})
    return jax.sharding.Mesh(np.array(ordered).reshape(-1, size), ("rest", "group"))


def collective_of(
    function: Callable[[jax.Array], jax.Array], operand_bytes: int, mesh: jax.sharding.Mesh
) -> Collective:
    """Returns the collective of `function`, if each device calls it on an operand of that size."""
    spec = P(("rest", "group"))
    shape, sharding = (mesh.size * operand_bytes // 4,), jax.NamedSharding(mesh, spec)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    lowered = jax.jit(mapped).lower(jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding))
    (collective,) = pocketpod.analyze(lowered).collectives
    return collective


def timings() -> Iterator[Timing]:
    for row in _rows("published_timings.csv"):
        kind, payload, slices = row["kind"], int(row["bytes"]), int(row["slices"])
        mesh = mesh_along(row["along"], row["topology"], slices)
        size = mesh.shape["group"]
        ours = collective_of(_OPS[kind], payload // size if kind == "all-gather" else payload, mesh)
        pod = f"{slices} x {row['topology']}" if slices > 1 else row["topology"]
        case = f"{pod} | {kind} of {payload / 2**20:.4g} MiB over {size}"
        yield Timing(case, ours.seconds, float(row["seconds"]))


@functools.cache
def analyses() -> dict[str, Analysis]:
    found = {}
    for row in _rows("libtpu_memory.csv"):
        slices, name = int(row["slices"]), row["program"]
        pod = topologies.get_topology_desc(row["topology"], "pocketpod", num_slices=slices)
        found[name] = pocketpod.analyze(PROGRAMS[name](pod.devices).lower())
    return found


def payloads() -> dict[str, dict[str, list[int]]]:
    """Returns our bytes and libtpu's, for each program and kind of collective.

    libtpu writes an all-reduce between two slices as sends, so ours are listed as such.
    """
    table: dict[str, dict[str, list[int]]] = {}
    for row in _rows("libtpu_collectives.csv"):
        kinds = table.setdefault(row["program"], collections.defaultdict(lambda: [0, 0]))
        kinds[row["kind"]][1] = int(row["bytes"])
    for name, kinds in table.items():
        for each in analyses()[name].collectives:
            kinds["dcn-send" if each.crosses_slices else each.kind][0] += each.total_bytes
    return table


def _rows(name: str) -> list[dict[str, str]]:
    with (_DATA / name).open() as lines:
        return [*csv.DictReader(lines)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Program | MiB in one call: pocketpod / libtpu |\n|---|---|")
    for name, kinds in payloads().items():
        cells = (
            f"{kind} {ours / 2**20:,.0f} / {theirs / 2**20:,.0f}"
            for kind, (ours, theirs) in sorted(kinds.items())
            if max(ours, theirs) >= 2**20
        )
        print(f"| `{name}` | {'; '.join(cells)} |")
    print("\n| Pod | Collective | Estimate | Published | Error |\n|---|---|---|---|---|")
    compared = [*timings()]
    for each in compared:
        times = " | ".join(map(format_seconds, (each.estimate, each.published)))
        print(f"| {each.case} | {times} | {each.error:+.0%} |")
    print(f"\nMedian error: {statistics.median(abs(each.error) for each in compared):.0%}")


if __name__ == "__main__":
    main()
