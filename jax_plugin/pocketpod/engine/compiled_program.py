"""What the engine returns for each compile. The plugin reads it into a ProgramInfo."""

import dataclasses
from collections.abc import Callable, Mapping

from pocketpod.analysis.device_module import DeviceModule
from pocketpod.analysis.estimate import Estimate
from pocketpod.analysis.summary import Summary
from pocketpod.compiler.options import Options
from pocketpod.executors.interface import Executable
from pocketpod.topology import Topology


@dataclasses.dataclass(frozen=True)
class CompiledProgram:
    fingerprint: str
    options: Options
    estimate: Estimate
    executable: Executable | None
    """It is None if this process has none of the devices, or if they are compile-only."""
    costs: Mapping[str, float]
    serialize: Callable[[], bytes]
    stats_index: int
    """The index under which the run's statistics count its calls, or -1 if they do not."""
    is_watched: bool
    """Whether the engine is to be told of each call."""
    pod: Topology
    analyze: Callable[[], Summary]
    """Works out its time and its findings."""
    pod_seconds: float | None
    """How long a call takes in real time, or None if its results need not wait."""
    has_callbacks: bool

    @property
    def name(self) -> str:
        return self.estimate.name

    @property
    def module(self) -> DeviceModule:
        """The module that JAX sees, as in `compiled.as_text()`."""
        return (self.executable and self.executable.optimized) or self.estimate.view
