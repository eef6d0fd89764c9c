"""The C++ plugin, as a Python module. See xla_plugin/python/."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from pocketpod.compiler.groups.reader import Groups
from pocketpod.engine import Engine
from pocketpod.engine.compiled_program import CompiledProgram

class HostView:
    """Read-only bytes of an array, which stay valid for as long as this object lives."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Tiling:
    """Which tile of a folded program's array each device has."""

    def __init__(self, grid: Sequence[int], tiles: Sequence[int], /) -> None: ...

class RunStats:
    """See xla_plugin/runtime/journal.h."""

    def open(self) -> None: ...
    def read(self) -> tuple[list[int], list[int], int]:
        """The fields of its Contents."""

class Plugin:
    def run_stats(self) -> RunStats: ...
    def shutdown(self, timeout_ms: int, cancel: bool, /) -> bool:
        """Refuses new launches. True once the others have ended and Python is let go of."""

    def forget_workers(self) -> None:
        """For a forked child, which has none of the plugin's threads."""

    def borrow(
        self, address: int, element_type: str, dims: Sequence[int], minor_to_major: Sequence[int], /
    ) -> HostView:
        """The memory behind an array's `unsafe_buffer_pointer()`, safe from its deletion."""

    def join(self, sequencer: LaunchSequencer | None, /) -> None:
        """Clients that are made from now on share their pod with that job's other hosts."""

    def view_buffers(self, is_ready: Callable[[], object], /) -> dict[int, HostView]:
        """The row-major shards of the array whose method that is, by device id."""

    def redirect_uploads(
        self,
        pieces: Sequence[NDArray[Any]],
        element_type: str,
        markers: NDArray[Any],
        put: Callable[[], Any],
        /,
    ) -> Any:
        """`put()`, whose upload from each mark takes a piece's memory and does not copy it."""

class Job:
    """See xla_plugin/hosts/job.h. An address is an IP address and two ports."""

    def __init__(self, host: int, count: int, ip: str, key: Sequence[int], /) -> None: ...
    @property
    def address(self) -> tuple[str, int, int]: ...
    def connect(self, addresses: Sequence[tuple[str, int, int]], /) -> None: ...
    def failure(self) -> str | None: ...
    def current_wait(self) -> tuple[list[int], str, float] | None:
        """For which hosts, in what, and for how many seconds by now."""

    def leave(self, sequencer: LaunchSequencer, timeout_ms: int, /) -> bool:
        """True once this host's programs have ended and all have left, or the job is broken."""

    def close(self) -> None: ...

class LaunchSequencer:
    """See xla_plugin/runtime/turns.h."""

    def __init__(self, job: Job, fatal_launch: int, /) -> None: ...
    def running(self) -> tuple[int, list[int], str] | None:
        """The turn, the other hosts and the description of the oldest program that is running."""

def owners_of_devices(devices: int, processes: int, /) -> list[int]:
    """Returns the process that owns each of a pod's devices, in the topology's order."""

def point_c_stdout_at(descriptor: int, /) -> int:
    """Makes the C library's `stdout` write there, and returns where it wrote before."""

def install(
    engine: Engine, collect: Callable[[], object], attributes: Mapping[str, Sequence[int]], /
) -> Plugin:
    """Gives the plugin its engine, once. `collect` is called after references are dropped."""

def call_allowing_async_read(read: Callable[[Any], object], array: object, /) -> object:
    """`read(array)`, which promises not to hold the GIL while it waits for the array."""

def call_as_single_process(function: Callable[[], object], /) -> object:
    """Returns `function()`, during which every device seems to belong to process 0."""

def make_immortal(value: object, /) -> None:
    """Keeps an object from ever being freed, even if its references are miscounted."""

def await_callbacks(timeout_ms: int, /) -> bool:
    """Returns whether this thread's programs with callbacks have ended within that time."""

def upload_as_batch(steady: Sequence[NDArray[Any]], upload: Callable[[], object], /) -> object:
    """`upload()`, with the promise that `steady` do not change before it returns."""

def lay_out_on_chip(
    element_type: str, dims: Sequence[int], minor_to_major: Sequence[int], /
) -> tuple[int, int, int]:
    """The fields of a ChipLayout, in xla_plugin/runtime/padding.h."""

def describe_buffers(
    is_ready: Callable[[], object], /
) -> dict[int, tuple[int, int, str, bool | None]]:
    """The buffers of the array whose method that is, by device id.

    Each has its identity, its size on the chip, and its name. The last item is None for a buffer
    that has values or is not ready, and otherwise says whether the uncomputed array is large.
    """

def program_of_executable(get_memory_stats: Callable[[], object], /) -> CompiledProgram | None:
    """That of the executable whose method that is, if it is one of ours."""

def exit_with_in_place_of_zero(code: int, /) -> None: ...
def format_bytes(count: int, /) -> str: ...
def uncomputed_element(is_large: bool, /) -> HostView:
    """Zeros, an upload from which is an uncomputed array; see xla_plugin/runtime/uncomputed.h."""

MAX_SMALL_BYTES: int

def lower_groups(groups: Groups, /) -> tuple[list[int], list[int], list[tuple[str, int]]]:
    """The fields of a Lowering, in xla_plugin/sharding/lowering.h. Raises ValueError."""

def plan_ties(labels: Sequence[Sequence[int]], /) -> list[list[tuple[int, int | None]]]:
    """Groups of an array's index and maybe a dimension; see xla_plugin/sharding/ties.h."""

def describe_topology(name: bytes, slices: int, /) -> dict[str, Any]: ...
def deserialize_topology(line: str, /) -> dict[str, Any]: ...
def describe_element_types() -> list[tuple[str, str, int, int]]: ...
def describe_chips() -> list[dict[str, Any]]: ...

# Transfers. These raise jax.errors.JaxRuntimeError.

MARKER_BYTES: int

class Allocator: ...

class BlockRecycler:
    """See xla_plugin/runtime/block_recycler.h."""

    def __init__(self, allocator: Allocator, /) -> None: ...
    def close(self) -> None: ...

class LeafSpec:
    """A Spec of xla_plugin/transfer/manifest.h. For an array on the pod, `slot_of_device` has the
    id of one device for each of `tiles`."""

    def __init__(
        self,
        dtype: str,
        element_type: str,
        dims: Sequence[int],
        tile_dims: Sequence[int],
        tiles: Sequence[int],
        slot_of_device: Mapping[int, int],
        /,
    ) -> None: ...

class Tree:
    """A Manifest."""

    def __init__(
        self, names: bytes, containers: bytes, specs: Sequence[LeafSpec], leaves: Sequence[int], /
    ) -> None: ...

class Outgoing:
    """An offer, which is complete once it has each tile of each leaf."""

    def __init__(self, tree: Tree, allocator: Allocator, /) -> None: ...
    def share(self, leaves: list[Any], is_ready: Callable[[Any], bool], /) -> None:
        """Takes those that are on the pod, without a copy and without waiting."""

    def copy(self, leaf: int, slot: int, values: NDArray[Any], /) -> None: ...
    def fail(self, message: bytes, /) -> None: ...

class Incoming:
    """The memory that one pull fills."""

    def __init__(self, tree: Tree, memory: BlockRecycler, /) -> None: ...
    def redirect_uploads(self, put: Callable[..., Any], plans: list[Any], /) -> list[Any]:
        """For each leaf an array on the pod that gets ready with the pull, or None.

        Each spec has None or a plan: markers, a count of devices, and arguments with which `put`
        uploads each device's piece from `MARKER_BYTES * slot` bytes into the markers.
        """

    def wait(self, seconds: float, /) -> bool: ...
    def tile(self, leaf: int, slot: int, /) -> HostView: ...

TRANSFER_PROTOCOL_VERSION: int

class Secret:
    """See xla_plugin/transfer/secret.h."""

    @staticmethod
    def random(text: bytes, /) -> Secret: ...
    @staticmethod
    def typed(text: bytes, /) -> Secret: ...
    def key_for(self, salt: bytes, /) -> bytes: ...

class KeyPair:
    """See xla_plugin/transfer/crypto.h."""

    @property
    def public_key(self) -> bytes: ...
    @staticmethod
    def seal(message: bytes, receiver: bytes, /) -> bytes: ...
    def unseal(self, sealed: bytes, /) -> bytes: ...

class Server:
    def __init__(self, host: str, port: int, secret: Secret, local: bool, /) -> None: ...
    @property
    def port(self) -> int: ...
    def offer(self, uuid: int, outgoing: Outgoing, seconds: float | None, /) -> None: ...
    def cancel(self, uuid: int, /) -> bool: ...
    def await_pulled(self, uuid: int, seconds: float, /) -> bool: ...
    def close(self) -> None: ...

class Peer:
    def __init__(
        self,
        name: str,
        hosts: Sequence[str],
        port: int,
        secret: Secret,
        local: bool,
        streams: int,
        chunk_bytes: int,
        /,
    ) -> None: ...
    @property
    def link(self) -> str | None: ...
    @property
    def is_idle(self) -> bool: ...
    def pull(self, uuid: int, incoming: Incoming, seconds: float | None, /) -> int:
        """Gives an id for `cancel`."""

    def cancel(self, id: int, /) -> None: ...
    def close_when_idle(self) -> None: ...
    def close(self) -> None: ...
