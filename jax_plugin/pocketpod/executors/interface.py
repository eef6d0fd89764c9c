"""What every executor takes and returns. xla_plugin/python/ reads these classes by their fields."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy.typing as npt

from pocketpod import _native
from pocketpod.analysis.device_module import ArraySpec, DeviceModule
from pocketpod.compat import engine_devices, xla
from pocketpod.compiler.estimator import Estimator
from pocketpod.compiler.program import Program
from pocketpod.compiler.serialization import Compiled
from pocketpod.config import Settings


@dataclasses.dataclass(frozen=True)
class CompileRequest:
    program: Program
    """The program after the pipeline's run passes."""
    imported: Program
    """The program before them. Its signature is the one that JAX expects."""
    estimator: Estimator
    settings: Settings
    saved: Compiled
    """What a saved executable has come with. It is empty for a new program."""
    devices: Callable[[int], tuple[xla.Device, ...]] = engine_devices.first
    """Returns that many engine devices to run on. The placement decides which they are."""
    before_fold: Callable[[xla.Module, list[object]], None] = lambda _module, _callbacks: None
    """Lets the placement edit a module that is about to be folded, and its list of callbacks."""
    is_follower: bool = False
    """Whether another host computes the program if it is folded, so that this one needs no code."""


@dataclasses.dataclass(frozen=True)
class Runner:
    """The steps of a launch, on engine arrays that each have a shard on every engine device.

    The plugin makes the calls itself so that the first five can be built-in functions. That keeps
    a launch cheap, and keeps Ctrl-C from landing after its arguments have been donated.
    """

    start: Callable[[list[jax.Array], bool], Any]
    """Starts a run on these arguments, with a token if the flag is set."""
    take_token: Callable[[Any], object]
    take_results: Callable[[Any], list[jax.Array]]
    is_ready: Callable[[jax.Array], bool]
    wait: Callable[[Any], object]
    """Waits for a token, and raises if its run failed."""
    read: Callable[[jax.Array, int], tuple[npt.NDArray[Any], bool]]
    """Returns one shard of a ready array, and whether that is a copy."""
    results: Sequence[ArraySpec]
    devices: int
    """The number of engine devices that it runs on in this process."""
    is_brief: bool
    """Whether an idle engine runs it so quickly that the caller should just wait for it."""
    may_block: bool
    """Whether `start` may take as long as the run, so that a worker thread has to call it."""
    machine_bytes: int
    """The memory that a run really allocates in this process."""

    @classmethod
    def without_work(
        cls, results: Sequence[ArraySpec], read: Callable[[Any, int], tuple[npt.NDArray[Any], bool]]
    ) -> Self:
        """Returns a runner that starts nothing, and so has nothing to wait for."""

        def nothing(*_: object) -> Any:
            return None

        return cls(
            start=nothing,
            take_token=nothing,
            take_results=nothing,
            is_ready=lambda _: True,
            wait=nothing,
            read=read,
            results=results,
            devices=1,
            is_brief=True,
            may_block=True,  # Whatever stands in for it may compile first, or wait for other hosts.
            machine_bytes=0,
        )


@dataclasses.dataclass(frozen=True)
class CrossHostInfo:
    """What the hosts of a program compare before they launch it, and say if they differ."""

    fingerprint: str
    origin: str
    """Where the program was traced, as in ", traced at train.py:41"."""
    failure_policy: _native.FailurePolicy


@dataclasses.dataclass(frozen=True)
class Executable:
    """What an executor makes of a program."""

    executor: str
    """The name under which its machine code is saved. It is empty if there never is any."""
    parameters: Sequence[ArraySpec]
    runner: Runner
    import_array: Callable[[int, Sequence[Any], Sequence[int]], object]
    """Makes the argument for a parameter from HostArrays; see xla_plugin/runtime/engine.h."""
    machine_code: Callable[[], bytes] = bytes
    """Returns the code to save, or nothing if loading has to compile again."""
    specialize: Callable[[Sequence[object]], tuple[Runner, list[jax.Array]]] | None = None
    """Returns a runner for these very arguments, and the arrays to start it on.

    The plugin calls it for each launch of a dry program, and for arguments whose replicas differ.
    """
    optimized: DeviceModule | None = None
    """The module that each device really runs, if there is one. JAX then sees it, not the view."""
    costs: Mapping[str, float] | None = None
    """XLA:CPU's cost analysis of that module."""
    code_bytes: int = 0
    is_dry: bool = False
    cross_host: CrossHostInfo | None = None

    @property
    def is_folded(self) -> bool:
        return self.optimized is None


Executor = Callable[[CompileRequest], Executable]

_layout_ids = itertools.count()


@functools.cache
def layout_id(storage: Hashable) -> int:
    """Returns a number for one way to store an array. Arrays with equal numbers are alike.

    The plugin passes a result on as an argument, without an import, if the two numbers match.
    """
    return next(_layout_ids)
