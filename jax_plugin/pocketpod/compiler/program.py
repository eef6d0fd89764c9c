"""A StableHLO module with its options and its pod: what every pass takes and returns."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Self

from jax.extend.mlir import ir

from pocketpod.analysis.findings import Finding
from pocketpod.compat import emulation, xla
from pocketpod.compiler import outlining, ragged_dots, stablehlo
from pocketpod.compiler.options import Options
from pocketpod.topology import Topology
from pocketpod.tpu.kernels import machine


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A pass never changes `module`. It edits `copy_module()`, and returns `with_module(...)`."""

    module: ir.Module
    options: Options
    pod: Topology
    callbacks: Sequence[object] = ()
    """The Python functions that the module calls by their index."""
    findings: Sequence[Finding] = ()
    poses_as_tpu: bool = True
    """Whether the program is refused and rounded as on a TPU. If not, it is XLA:CPU's to judge."""
    is_loaded: bool = False
    """Whether it comes from a saved executable, which does not keep the TPU's flags."""

    @functools.cached_property
    def name(self) -> str:
        return xla.module_name(self.module)

    @functools.cached_property
    def op_names(self) -> frozenset[str]:
        """The names of the module's ops, with each custom call under the name of its target.

        It also has `stablehlo.HOST_WORK` if the host runs any of them.
        """
        return stablehlo.names_in(self.module)

    @functools.cached_property
    def has_emulated_ops(self) -> bool:
        return emulation.is_used_in(self.module)

    @functools.cached_property
    def has_mesh_kernels(self) -> bool:
        """Whether a Pallas kernel addresses other devices, and so runs for its whole mesh."""
        if machine.BEGIN_TARGET not in self.op_names:
            return False
        starts = stablehlo.find(self.module.operation, [machine.BEGIN_TARGET])
        return any(map(machine.is_for_a_mesh, starts))

    @functools.cached_property
    def has_ragged_dots(self) -> bool:
        return ragged_dots.COMPOSITE in self.op_names and bool(ragged_dots.find(self.module))

    @functools.cached_property
    def outline(self) -> outlining.Outline | None:
        """The program as many calls of a few functions, if it is an initializer that repeats."""
        return None if self.callbacks else outlining.outline(self.module, self.op_names)

    @functools.cached_property
    def text(self) -> bytes:
        """The module's text without source locations, which every fingerprint hashes."""
        return xla.module_text(self.module)

    def copy_module(self) -> ir.Module:
        return xla.copy_module(self.module)

    def with_module(self, module: ir.Module) -> Self:
        return dataclasses.replace(self, module=module)

    def part(self, function: outlining.Function) -> Self:
        """Returns one function of the outline as a program."""
        module = ir.Module.parse(function.bytecode, self.module.context)
        options = self.options.for_results(function.positions)
        return dataclasses.replace(self, module=module, options=options)

    def fingerprint(self) -> str:
        """Returns a hash of what the program computes, and on which devices."""
        return self.fingerprint_of(self.text)

    def fingerprint_of(self, module_text: bytes) -> str:
        parts = (module_text, self.options.device_assignment, self.options.overrides)
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def copier(self) -> Callable[[], "Program"]:
        """Returns a function that makes copies of this program, whose modules may be edited.

        The function holds the module as bytecode, since a parsed one keeps its MLIR context alive.
        """
        bytecode = xla.to_bytecode(self.module)
        others = self.options, self.pod, self.callbacks, self.findings, self.poses_as_tpu
        is_loaded = self.is_loaded
        return lambda: Program(xla.from_bytecode(bytecode), *others, is_loaded)
