"""Computes the geometry of the charts in report.html."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from pocketpod.report.document import Document

SHADES = 6
"""The number of shades for links that carry traffic. An idle link has the shade 0."""

# A limit above this multiple of the peak is not drawn, since it would flatten the curve.
_MAX_HEADROOM = 4


@dataclasses.dataclass(frozen=True)
class Curve:
    """An SVG path of bytes over time, in a box that is `width` wide and 100 high."""

    path: str
    width: int
    top_bytes: int
    peak_bytes: int
    limit_y: float | None


@dataclasses.dataclass(frozen=True)
class Layer:
    """The drawing of the chips that share a z coordinate. Chip (x, y) is drawn at (x, y)."""

    zs: list[int]
    """The z coordinates of all layers that look like this one, which are drawn only once."""
    links: dict[int, str]
    chips: dict[int, str]
    """Links and chips are SVG paths by shade. A chip has the shade of its link along z."""

    @property
    def label(self) -> str:
        runs = itertools.groupby(enumerate(self.zs), key=lambda each: each[1] - each[0])
        spans = ([z for _, z in run] for _, run in runs)
        return ", ".join(f"{zs[0]} to {zs[-1]}" if len(zs) > 1 else str(zs[0]) for zs in spans)


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str
    chips: int
    wraps: bool
    busiest_bytes: int


@dataclasses.dataclass(frozen=True)
class Slice:
    layers: list[Layer]
    axes: list[Axis]
    busiest_bytes: int


def curve(samples: Sequence[int], limit: int | None) -> Curve:
    peak = max(samples, default=0)
    is_limit_shown = limit is not None and limit <= _MAX_HEADROOM * peak
    top = max(peak, limit or 0) if is_limit_shown else peak

    def y(size: int) -> float:
        return round(100 - 100 * size / max(top, 1), 1)

    steps = "".join(f"V{y(size):g}h{len([*run])}" for size, run in itertools.groupby(samples))
    limit_y = y(limit) if limit and is_limit_shown else None
    return Curve(f"M0 100{steps}V100", max(len(samples), 1), top, peak, limit_y)


def slice_of(links: Document) -> Slice:
    shape = links["shape"]
    chips, busiest = math.prod(shape), max(links["bytes"])
    by_axis = [links["bytes"][axis * chips : (axis + 1) * chips] for axis in range(3)]
    alike = collections.defaultdict(list)
    for z in range(shape[2]):
        layer = slice(z * shape[0] * shape[1], (z + 1) * shape[0] * shape[1])
        shades = (
            tuple(-(-SHADES * load // max(busiest, 1)) for load in loads[layer])
            for loads in by_axis
        )
        alike[*shades].append(z)
    return Slice(
        [_layer(zs, shades, links) for shades, zs in alike.items()],
        [
            Axis(name, length, wraps, max(loads))
            for name, length, wraps, loads in zip("xyz", shape, links["wrap"], by_axis, strict=True)
            if length > 1
        ],
        busiest,
    )


def _layer(zs: list[int], shades: Sequence[Sequence[int]], links: Document) -> Layer:
    strokes: dict[int, list[str]] = collections.defaultdict(list)
    dots = collections.defaultdict(list)
    for i, (along_x, along_y, along_z) in enumerate(zip(*shades, strict=True)):
        y, x = divmod(i, links["shape"][0])
        strokes[along_x] += _link(x, y, 0, links)
        strokes[along_y] += _link(x, y, 1, links)
        dots[along_z].append(f"M{x} {y}h0")
    joined = (
        {shade: "".join(paths[shade]) for shade in sorted(paths)} for paths in (strokes, dots)
    )
    return Layer(zs, *joined)


def _link(x: int, y: int, axis: int, links: Document) -> Iterator[str]:
    """Yields the SVG path of a chip's link. A wraparound link is drawn as a stub at each edge."""
    line = "hv"[axis]
    if (x, y)[axis] + 1 < links["shape"][axis]:
        yield f"M{x} {y}{line}1"
    elif links["wrap"][axis]:
        yield f"M{x} {y}{line}.5M{x * axis} {y * (1 - axis)}{line}-.5"
