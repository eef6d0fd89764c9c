"""The plugin's chips and topologies, as Python values. This module needs no JAX."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from pocketpod import _native

Coords = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    device_kind: str
    axes: int
    devices_per_chip: int
    cores_per_device: int
    hbm_bytes: int
    """A device's memory, before the runtime takes its small share."""
    vmem_bytes: int
    """The size of one core's vector memory, VMEM."""
    default_vmem_limit_bytes: int
    """How much VMEM a Pallas kernel may use unless it asks for more."""
    largest_slice: str


class Site(NamedTuple):
    """A device's id and its position in the pod."""

    id: int
    host_index: int
    slice_index: int
    coords: Coords
    core_on_chip: int


class Link(NamedTuple):
    """A cable from one chip to the next along an axis, or from the last to the first."""

    start: Coords
    end: Coords
    axis: int
    wraps: bool


@dataclasses.dataclass(frozen=True)
class Topology:
    name: str
    chip: Chip
    shape: Coords
    slices: int
    chips_per_host_bounds: Coords
    wrap: tuple[bool, bool, bool]
    hosts: int
    hbm_bytes_per_device: int
    sites: tuple[Site, ...]
    """The devices, in the order of `jax.devices()`."""
    links: tuple[Link, ...]
    """The links within one slice."""
    serialized: str
    """The whole topology as one line, which `deserialize` reads."""

    @property
    def chips(self) -> int:
        return math.prod(self.shape) * self.slices

    @property
    def title(self) -> str:
        return title_of(self.name, self.slices)

    @functools.cached_property
    def site_of(self) -> dict[int, Site]:
        """Maps each device's id to its site."""
        return {site.id: site for site in self.sites}


def title_of(name: str, slices: int) -> str:
    """Returns the name of a whole pod, such as "2 slices of v5e:4x4"."""
    return f"{slices} slices of {name}" if slices > 1 else name


def chips() -> list[Chip]:
    return [Chip(**fields) for fields in _native.describe_chips()]


@functools.lru_cache(maxsize=2)
def describe(name: str, slices: int = 1) -> Topology:
    """Returns the pod of `slices` slices called `name`, or raises ValueError if there is none."""
    return _built(_native.describe_topology(name.encode(errors="replace"), min(slices, 2**63 - 1)))


@functools.lru_cache(maxsize=2)
def deserialize(line: str) -> Topology:
    """Returns the pod that a device has as its attribute `serialized_pod`."""
    return _built(_native.deserialize_topology(line))


def _built(fields: dict[str, Any]) -> Topology:
    fields["chip"] = Chip(**fields["chip"])
    fields["sites"] = tuple(map(Site._make, fields["sites"]))
    fields["links"] = tuple(map(Link._make, fields["links"]))
    return Topology(**fields)
