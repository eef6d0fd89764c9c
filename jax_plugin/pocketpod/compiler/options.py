"""The compile options that JAX sends with a program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

from pocketpod import hlo
from pocketpod.compat import xla
from pocketpod.errors import error
from pocketpod.topology import Topology
from pocketpod.tpu import flags


@dataclasses.dataclass(frozen=True)
class Options:
    serialized: bytes
    """A CompileOptionsProto, without the flags that only a TPU's compiler has."""
    replicas: int
    partitions: int
    device_assignment: bytes
    """A DeviceAssignmentProto of the pod's devices. It is empty if any one device will do."""
    tpu_flags: flags.TpuFlags = dataclasses.field(default_factory=flags.TpuFlags)
    """The flags of LIBTPU_INIT_ARGS, overridden by the program's `compiler_options`."""

    @classmethod
    def parse(cls, serialized: bytes, pod: Topology | None, given: flags.TpuFlags | None) -> Self:
        """Reads the options. If they name no devices, they get the first ones of `pod`.

        Their TPU flags override those that are `given`, and are ignored if that is None.
        """
        options = xla.CompileOptions.ParseFromString(serialized)
        overrides = options.env_option_overrides
        tpu = given.overridden_by(overrides, "compiler_options") if given else flags.TpuFlags()
        kept = flags.without(overrides, are_read=given is not None)
        if kept != overrides:
            options.env_option_overrides = kept
            serialized = options.SerializeAsString()
        if pod and not options.device_assignment and not options.compile_portable_executable:
            count = options.num_replicas * options.num_partitions
            xla.assign_devices(options, _first_ids(pod, count))
            serialized = options.SerializeAsString()
        assignment = options.device_assignment.serialize() if options.device_assignment else b""
        return cls(serialized, options.num_replicas, options.num_partitions, assignment, tpu)

    @property
    def device_count(self) -> int:
        return self.replicas * self.partitions

    @functools.cached_property
    def device_ids(self) -> tuple[int, ...]:
        return hlo.device_ids(self.device_assignment)

    @property
    def overrides(self) -> bytes:
        """The user's compiler options as text, less those about dumps, which change no program."""
        overrides = xla.CompileOptions.ParseFromString(self.serialized).env_option_overrides
        kept = sorted(each for each in overrides if "_dump" not in each[0])
        return repr((kept, self.tpu_flags)).encode()

    @property
    def uses_shardy(self) -> bool:
        build = xla.CompileOptions.ParseFromString(self.serialized).executable_build_options
        return bool(build.use_shardy_partitioner)

    def overridden_by(self, serialized: bytes, given: flags.TpuFlags | None) -> Self:
        """Returns the options in `serialized` if their device count matches, and else `self`."""
        other = self.parse(serialized, None, given) if serialized else self
        if len(other.device_ids) != self.device_count:
            return self
        return dataclasses.replace(other, replicas=self.replicas, partitions=self.partitions)

    def for_results(self, positions: Sequence[int | None]) -> Self:
        """Returns the options for a part of the program, which has these of its results.

        The compiler may choose shardings for the part's parameters, and where a position is None.
        """
        options = xla.CompileOptions.ParseFromString(self.serialized)
        build = options.executable_build_options
        is_open = build.allow_spmd_sharding_propagation_to_output or [False]
        build.allow_spmd_sharding_propagation_to_parameters = [True]
        build.allow_spmd_sharding_propagation_to_output = [
            at is None or is_open[at if len(is_open) > 1 else 0] for at in positions
        ]
        return dataclasses.replace(self, serialized=options.SerializeAsString())

    def for_engine_devices(self, ids: Sequence[int]) -> xla.CompileOptions:
        """Returns the options for XLA:CPU, with the engine's devices in place of the pod's."""
        options = xla.CompileOptions.ParseFromString(self.serialized)
        xla.assign_devices(options, ids)
        return options


def _first_ids(pod: Topology, count: int) -> list[int]:
    if count > len(pod.sites):
        raise error(
            "INVALID_ARGUMENT",
            f"The program needs {count} devices, and {pod.title} has {len(pod.sites)}.",
        )
    return [site.id for site in pod.sites[:count]]
