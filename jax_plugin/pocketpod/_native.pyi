"""The C++ plugin, as a Python module. See xla_plugin/python/."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from pocketpod.compiler.groups.reader import ShardingGroups
from pocketpod.engine import Engine
from pocketpod.engine.compiled_program import CompiledProgram

class HostView:
    """Read-only bytes of an array, which stay valid for as long as this object lives."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Tiling:
    """Which tile of a folded program's array each device has."""

    def __init__(self, grid: Sequence[int], tiles: Sequence[int], /) -> None: ...
    @property
    def grid(self) -> list[int]: ...
    @property
    def tiles(self) -> list[int]: ...

class RunStats:
    """A run's call counts and its HBM use over time. See xla_plugin/runtime/run_stats.h."""

    def open(self) -> None: ...
    def read(self) -> tuple[list[int], list[int], int]:
        """Returns the calls of each program, the samples of HBM use, and the calls per sample."""

class PodClock:
    """Times the launches of a run in real time. See xla_plugin/runtime/pod_clock.h."""

    def note_compile(self) -> None:
        """Keeps the current pause of any device from counting as idle time."""

    def usage_by_program(self) -> dict[int, tuple[int, float, float, float, float]]:
        """Returns each program's calls, and their busy, idle, overhead and blocked seconds."""

    def seconds_since_busy(self) -> float:
        """Returns the time since the last launch has ended, which is negative until it has."""

    def stop(self) -> None:
        """Makes results ready as soon as they are computed, from now on."""

class Plugin:
    def clock(self) -> PodClock: ...
    def run_stats(self) -> RunStats: ...
    def shutdown(self, timeout_ms: int, cancel: bool, /) -> bool:
        """Refuses new launches. Returns True once all have ended and Python is detached."""

    def forget_workers(self) -> None:
        """Makes callers run their own launches, since a forked child has no worker threads."""

    def borrow(
        self, address: int, element_type: str, dims: Sequence[int], minor_to_major: Sequence[int], /
    ) -> HostView:
        """Returns the memory at an array's `unsafe_buffer_pointer()`, and keeps it alive."""

    def pose_as_tpu(self, poses: bool, /) -> None:
        """Sets whether the layouts that the plugin takes and reports are a TPU's."""

    def join(self, sequencer: LaunchSequencer | None, /) -> None:
        """Makes clients created from now on share their pod with the sequencer's other hosts."""

    def dry_hosts(self, hosts: Hosts, limit_bytes: int, /) -> Hosts:
        """Wraps the hosts of a dry run, so that uncomputed arrays can be copied between them."""

    def absent_hosts(self, host: int, count: int, /) -> Hosts:
        """Returns stand-ins for all of `count` hosts but this one."""

    def view_buffers(self, is_ready: Callable[[], object], /) -> dict[int, HostView]:
        """Returns an array's row-major shards by device id, given its `is_ready` method."""

    def redirect_uploads(
        self,
        shards: Sequence[NDArray[Any]],
        element_type: str,
        markers: NDArray[Any],
        put: Callable[[], Any],
        /,
    ) -> Any:
        """Returns `put()`, during which an upload from the i-th marker aliases the i-th array."""

    def upload_tiles(self, shards: Sequence[Any], plan: object, put: Callable[[], Any], /) -> Any:
        """Copies `shards` into one array, and returns `put()`, whose markers alias its tiles.

        `plan` is a `compat.tiles.Plan`. Returns None if the shards do not fit it, or if their
        replicas differ.
        """

class FailurePolicy(enum.Enum):
    """What the hosts of a launch do about a run that fails. See xla_plugin/runtime/hosts.h."""

    ABORT_JOB = ...
    COMPARE = ...
    AGREED = ...

LAUNCH_TOPIC: int
"""A wait for a message on this topic ends when the job fails."""

class Hosts:
    """The other hosts, as the plugin sees them."""

class Job(Hosts):
    """This process's connections to the other hosts of its job. See xla_plugin/hosts/job.h.

    An address is an IP address, a control port and a transfer port.
    """

    def __init__(self, host: int, count: int, ip: str, key: Sequence[int], /) -> None: ...
    @property
    def address(self) -> tuple[str, int, int]: ...
    def connect(self, addresses: Sequence[tuple[str, int, int]], /) -> None: ...
    def post(self, host: int, topic: int, message: bytes, /) -> None: ...
    def take(self, host: int | None, topic: int, timeout_ms: int, /) -> tuple[int, bytes] | None:
        """Returns a message with its sender, or None in time. Raises if none can come any more."""

    def failure(self) -> str | None: ...
    def current_wait(self) -> tuple[list[int], str, float] | None:
        """Returns which hosts this one is waiting for, in what, and for how many seconds so far."""

    def leave(self, sequencer: LaunchSequencer, timeout_ms: int, /) -> bool:
        """Returns True once this host's programs have ended and all have left, or on a failure."""

    def close(self) -> None: ...

class LaunchSequencer:
    """Orders the launches that span hosts. See xla_plugin/runtime/launch_sequencer.h."""

    def __init__(self, hosts: Hosts, fatal_launch: int, /) -> None: ...
    def running(self) -> tuple[int, list[int], str] | None:
        """Returns the number, the other hosts and the description of the oldest running launch."""

def owners_of_devices(devices: int, processes: int, /) -> list[int]:
    """Returns the process that owns each of a pod's devices, in the topology's order."""

def redirect_c_stdout(descriptor: int, /) -> int:
    """Makes the C library's `stdout` write to `descriptor`, and returns the previous one."""

def install(
    engine: Engine, collect: Callable[[], object], attributes: Mapping[str, Sequence[int]], /
) -> Plugin:
    """Gives the plugin its engine, once. `collect` is called after references are dropped."""

def call_allowing_async_read(read: Callable[[Any], object], array: object, /) -> object:
    """Returns `read(array)`, which must not hold the GIL while it waits for the array."""

def call_as_single_process(function: Callable[[], object], /) -> object:
    """Returns `function()`, during which every device seems to belong to process 0."""

def make_immortal(value: object, /) -> None:
    """Keeps an object from ever being freed, even if its references are miscounted."""

def await_callbacks(timeout_ms: int, /) -> bool:
    """Returns whether this thread's programs with callbacks have ended within that time."""

def upload_as_batch(unchanging: Sequence[NDArray[Any]], upload: Callable[[], object], /) -> object:
    """Returns `upload()`. The caller promises that the given arrays do not change meanwhile."""

def lay_out_on_chip(
    element_type: str, dims: Sequence[int], minor_to_major: Sequence[int], /
) -> tuple[int, int, int]:
    """Returns an array's padded size on a TPU, and the dimensions along a tile's rows and columns.

    See ChipLayout in xla_plugin/runtime/padding.h.
    """

def describe_chip_layout(shape: object, /) -> tuple[int, list[int], list[list[int]], int]:
    """Returns an `hlo.Shape`'s padded size on a TPU, and the fields of its layout there."""

def describe_buffers(
    is_ready: Callable[[], object], /
) -> dict[int, tuple[int, int, str, bool | None]]:
    """Describes an array's buffers by device id, given its `is_ready` method.

    Each has its identity, its size on the chip, and its name. The last item is None for a buffer
    that has values or is not ready, and otherwise says whether the uncomputed array is large.
    """

def split_array(
    is_ready: Callable[[], object], slices: int, plan: object, put: Callable[[], Any], /
) -> Any:
    """Returns `put()`, whose markers alias the tiles of an array on one device, ready or not.

    `is_ready` is the array's method, and `plan` is a `compat.tiles.Plan`. The device is charged
    for that many `slices` for a moment. Returns None if it has no room for them.
    """

def program_of_executable(get_memory_stats: Callable[[], object], /) -> CompiledProgram | None:
    """Returns the program of the method's executable, or None if that is another backend's."""

def available_machine_bytes() -> int: ...
def record_exit_code(path: bytes) -> None: ...
def override_zero_exit_code(code: int, /) -> None: ...
def format_bytes(count: int, /) -> str: ...
def uncomputed_element(is_large: bool, /) -> HostView:
    """Returns zeros whose upload makes an uncomputed array. See xla_plugin/runtime/uncomputed.h."""

MAX_SMALL_BYTES: int

def lower_groups(groups: ShardingGroups, /) -> tuple[list[int], list[int], list[tuple[str, int]]]:
    """Returns each member's new group, the members that need a copy, and warnings.

    Raises ValueError for a group that the compiler would refuse. See
    xla_plugin/sharding/lowering.h.
    """

def plan_ties(labels: Sequence[Sequence[int]], /) -> list[list[tuple[int, int | None]]]:
    """Returns the groups that tie dimensions with equal labels. See xla_plugin/sharding/ties.h.

    A member is an array's index, and one of its dimensions or None for the whole array.
    """

def describe_topology(name: bytes, slices: int, /) -> dict[str, Any]: ...
def deserialize_topology(line: str, /) -> dict[str, Any]: ...
def describe_element_types() -> list[tuple[str, str, int, int]]: ...
def kernel_handlers() -> tuple[object, object]:
    """Returns the two FFI handlers of xla_plugin/kernels/handlers.h, as capsules."""

def describe_chips() -> list[dict[str, Any]]: ...

# Transfers. These raise jax.errors.JaxRuntimeError.

MARKER_BYTES: int

class Allocator: ...

class BlockRecycler:
    """Reuses large blocks that a loop has just freed. See xla_plugin/runtime/block_recycler.h."""

    def __init__(self, allocator: Allocator, /) -> None: ...
    def close(self) -> None: ...

class LeafSpec:
    """A leaf's type, shape and tiles. See Spec in xla_plugin/transfer/manifest.h.

    For an array on the pod, `slot_of_device` has the id of one device for each of `tiles`.
    """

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
    """Describes a tree of arrays. See Manifest in xla_plugin/transfer/manifest.h."""

    def __init__(
        self, names: bytes, containers: bytes, specs: Sequence[LeafSpec], leaves: Sequence[int], /
    ) -> None: ...

class Outgoing:
    """An offer, which is complete once it has each tile of each leaf."""

    def __init__(self, tree: Tree, allocator: Allocator, /) -> None: ...
    def share(self, leaves: list[Any], is_ready: Callable[[Any], bool], /) -> None:
        """Provides the leaves that are on the pod, without a copy and without waiting."""

    def copy(self, leaf: int, slot: int, values: NDArray[Any], /) -> None: ...
    def fail(self, message: bytes, /) -> None: ...

class Incoming:
    """The memory that one pull fills."""

    def __init__(self, tree: Tree, memory: BlockRecycler, /) -> None: ...
    def redirect_uploads(self, put: Callable[..., Any], plans: list[Any], /) -> list[Any]:
        """Returns for each leaf an array on the pod that becomes ready with the pull, or None.

        Each spec has None or a plan: markers, a count of devices, and arguments with which `put`
        uploads each device's shard from `MARKER_BYTES * slot` bytes into the markers.
        """

    def wait(self, seconds: float, /) -> bool: ...
    def tile(self, leaf: int, slot: int, /) -> HostView: ...

TRANSFER_PROTOCOL_VERSION: int

class Secret:
    """The secret that a server and its peers share. See xla_plugin/transfer/secret.h."""

    @staticmethod
    def random(text: bytes, /) -> Secret: ...
    @staticmethod
    def typed(text: bytes, /) -> Secret: ...
    def key_for(self, salt: bytes, /) -> bytes: ...

class KeyPair:
    """A fresh X25519 key pair. See xla_plugin/transfer/crypto.h."""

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
        """Starts a pull without waiting, and returns an id for `cancel`."""

    def cancel(self, id: int, /) -> None: ...
    def close_when_idle(self) -> None: ...
    def close(self) -> None: ...
