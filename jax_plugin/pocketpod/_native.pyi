"""The C++ plugin, as a Python module. See xla_plugin/python/."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from pocketpod.engine import Engine
from pocketpod.engine.groups.reader import Groups

class HostView:
    """Read-only bytes of an array, which stay valid for as long as this object lives."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Tiling:
    """Which tile of a folded program's array each device has."""

    def __init__(self, grid: Sequence[int], tiles: Sequence[int], /) -> None: ...

class Plugin:
    def shutdown(self, timeout_ms: int, cancel: bool, /) -> bool:
        """Refuses new launches. True once the others have ended and Python is let go of."""

    def forget_workers(self) -> None:
        """For a forked child, which has none of the plugin's threads."""

    def borrow(
        self, address: int, element_type: str, dims: Sequence[int], minor_to_major: Sequence[int], /
    ) -> HostView:
        """The memory behind an array's `unsafe_buffer_pointer()`, safe from its deletion."""

def install(
    engine: Engine, collect: Callable[[], object], attributes: Mapping[str, Sequence[int]], /
) -> Plugin:
    """Gives the plugin its engine, once. `collect` is called after references are dropped."""

def call_as_patient_reader(read: Callable[[Any], object], array: object, /) -> object:
    """`read(array)`, which promises not to hold the GIL while it waits for the array."""

def upload_as_batch(steady: Sequence[NDArray[Any]], upload: Callable[[], object], /) -> object:
    """`upload()`, with the promise that `steady` do not change before it returns."""

def lower_groups(groups: Groups, /) -> tuple[list[int], list[int], list[tuple[str, int]]]:
    """The fields of a Lowering, in xla_plugin/sharding/lowering.h. Raises ValueError."""

def plan_ties(labels: Sequence[Sequence[int]], /) -> list[list[tuple[int, int | None]]]:
    """Groups of an array's index and maybe a dimension; see xla_plugin/sharding/ties.h."""

def describe_topology(name: bytes, slices: int, /) -> dict[str, Any]: ...
def describe_chips() -> list[dict[str, Any]]: ...
