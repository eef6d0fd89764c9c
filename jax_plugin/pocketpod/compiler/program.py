"""A program as JAX hands it over."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

from pocketpod import hlo
from pocketpod.compat import emulation, xla
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compiler import stablehlo
from pocketpod.compiler.passes import lower_checks
from pocketpod.errors import error
from pocketpod.tpu import flags

if TYPE_CHECKING:
    from pocketpod.compiler.passes import lower_sharding_groups as groups


@dataclasses.dataclass(frozen=True)
class Pod:
    """The pod that a program is for."""

    name: str
    """Such as "2 slices of v5e:4x4"."""
    device_ids: Sequence[int]
    serialized: str = ""

    def first_ids(self, count: int) -> Sequence[int]:
        if count > len(self.device_ids):
            raise error(
                "INVALID_ARGUMENT",
                f"The program needs {count} devices, and {self.name} has {len(self.device_ids)}.",
            )
        return self.device_ids[:count]


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    code: bytes
    module: xla.Module
    op_names: frozenset[str]
    """The names of the module's ops as it came, with each custom call under its target's."""
    has_emulated_ops: bool
    callbacks: Sequence[object]
    options: bytes
    replicas: int
    partitions: int
    assignment: bytes
    """The pod's devices, as a DeviceAssignmentProto. Empty for "any one device"."""
    notes: Sequence["groups.Note"] = ()

    @classmethod
    def parse(cls, code: bytes, options: bytes, pod: Pod, callbacks: CallbackTable) -> Self:
        parsed, options = _parse_options(options)
        module, op_names, notes = read(code, parsed.num_partitions)
        for note in notes:
            note.warn()
        if not parsed.device_assignment and not parsed.compile_portable_executable:
            xla.assign_devices(parsed, pod.first_ids(parsed.num_replicas * parsed.num_partitions))
            options = parsed.SerializeAsString()
        users = callbacks.take(module)
        return cls(
            name=xla.module_name(module),
            code=code,
            module=module,
            op_names=op_names,
            has_emulated_ops=emulation.are_in(module),
            callbacks=[*users, *_lower_checks(module, op_names, len(users))],
            options=options,
            replicas=parsed.num_replicas,
            partitions=parsed.num_partitions,
            assignment=_assignment(parsed),
            notes=notes,
        )

    @property
    def device_count(self) -> int:
        return self.replicas * self.partitions

    @property
    def user_callbacks(self) -> list[object]:
        """The callbacks that came with the module, and that a saved copy of it would lack."""
        return [each for each in self.callbacks if not isinstance(each, lower_checks.Check)]

    @property
    def device_ids(self) -> tuple[int, ...]:
        return hlo.device_ids(self.assignment)

    def moved_by(self, options: bytes) -> Self:
        """This program on the devices that `options` name, if they name as many as it needs."""
        if not options:
            return self
        parsed, options = _parse_options(options)
        assignment = _assignment(parsed)
        if len(hlo.device_ids(assignment)) != self.device_count:
            return self
        return dataclasses.replace(self, options=options, assignment=assignment)

    def reparser(self) -> Callable[[], "Program"]:
        """Gives copies with a module of their own, and keeps no MLIR context alive in between."""
        fields = {name: value for name, value in vars(self).items() if name != "module"}
        first_check = len(self.user_callbacks)

        def reparse() -> Program:
            module, op_names, _ = read(fields["code"], fields["partitions"])
            _lower_checks(module, op_names, first_check)
            return Program(module=module, **fields)

        return reparse

    def options_for(self, engine_ids: Sequence[int]) -> xla.CompileOptions:
        """The user's options, with the engine's devices in place of the pod's."""
        options = xla.CompileOptions.ParseFromString(self.options)
        xla.assign_devices(options, engine_ids)
        return options

    @property
    def overrides(self) -> bytes:
        """The user's compiler options, but for those about dumps, which change no program."""
        overrides = xla.CompileOptions.ParseFromString(self.options).env_option_overrides
        return repr(sorted(each for each in overrides if "_dump" not in each[0])).encode()

    def fingerprint(self) -> str:
        parts = (xla.module_text(self.module), self.assignment, self.overrides)
        return hashlib.sha256(b"".join(parts)).hexdigest()


def read(
    code: bytes, partitions: int
) -> tuple[xla.Module, frozenset[str], Sequence["groups.Note"]]:
    """Returns the module with its sharding groups lowered, its ops' names, and notes on groups."""
    module = xla.parse_module(code)
    op_names = stablehlo.names_in(module)
    # Lowering loads LAPACK, and a stored program never went through that. Its calls would crash.
    if any(map(xla.is_lapack, op_names)):
        xla.load_lapack()
    if op_names.isdisjoint(("sdy.sharding_group", "Sharding")):
        return module, op_names, ()
    from pocketpod.compiler.passes import lower_sharding_groups as groups

    return module, op_names, groups.lower(module, partitions)


def _lower_checks(
    module: xla.Module, op_names: frozenset[str], first: int
) -> list[lower_checks.Check]:
    return lower_checks.lower(module, first) if "stablehlo.composite" in op_names else []


def _parse_options(serialized: bytes) -> tuple[xla.CompileOptions, bytes]:
    """Both forms, without what only a TPU's compiler takes."""
    options = xla.CompileOptions.ParseFromString(serialized)
    kept = flags.without(options.env_option_overrides)
    if kept == options.env_option_overrides:
        return options, serialized
    options.env_option_overrides = kept
    return options, options.SerializeAsString()


def _assignment(options: xla.CompileOptions) -> bytes:
    return options.device_assignment.serialize() if options.device_assignment else b""
