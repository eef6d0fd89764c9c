"""Compiles a folded program, or a part of one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from pocketpod import _native, hlo
from pocketpod.compat import emulation, xla
from pocketpod.compiler import partitioning, stablehlo
from pocketpod.compiler.description import ArraySpec
from pocketpod.compiler.passes import lower_checks
from pocketpod.compiler.program import Program
from pocketpod.compiler.replica_classes import ReplicaClasses, indices
from pocketpod.executors import runner
from pocketpod.executors.callback_guard import CallbackGuard
from pocketpod.executors.devices import Devices
from pocketpod.executors.fold import rewrite, survey, tiling
from pocketpod.executors.fold.errors import NoGlobalView, Unfoldable
from pocketpod.executors.fold.tiling import Tiling

Narrow = Callable[[ir.Module], tuple[Sequence[int], Sequence[int]]]
"""Takes ops out of a module, and tells which of main's parameters and results are left."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """An argument whose replicas differ."""

    array: jax.Array
    placement: Tiling


@dataclasses.dataclass(frozen=True)
class Built:
    """Machine code, with the places of its parameters and results among the program's."""

    loaded: runner.Loaded
    parameters: Sequence[int]
    results: Sequence[int]


class FoldedProgram:
    """One program, of which arguments with differing replicas need variants."""

    def __init__(self, source: Program, devices: Devices, stored_view: bytes = b"") -> None:
        if source.replicas > 1:
            raise Unfoldable("its replicas, where JAX's programs have partitions")
        self._devices, self._engine = devices, devices.first(1)
        self._callbacks, self._count = source.callbacks, source.device_count
        self._options = xla.for_one_device(source.options, self._engine[0])
        self._reparse = source.reparser()

        view = partitioning.view(source, self._engine[0], stored_view)
        self.view: bytes = view.SerializeToString()
        self._aliases = {
            alias.parameter_number: (alias.output_shape_index or [0])[0]
            for alias in view.input_output_alias.entries
        }
        described = partitioning.describe(source, view, self._engine[0])
        self._parameters = self._placements(described.parameters, described.parameter_shardings)
        self._results = self._placements(described.results, described.result_shardings)
        self.description = dataclasses.replace(
            described,
            parameters=self._place(described.parameters, self._parameters),
            results=self._place(described.results, self._results),
        )

    def reparse(self) -> Program:
        """Without the code of the kernels that a dry run skips. No other run gets here with any."""
        source = self._reparse()
        if source.has_emulated_ops:
            emulation.replace(source.module, only_skipped=True)
        return source

    def _runnable_view(self) -> bytes:
        source = self.reparse()
        if not source.has_emulated_ops:
            return self.view
        stablehlo.remove_ops(source.module, frozenset(["InspectSharding"]))  # Called for the view.
        return partitioning.partitioned(source, self._engine[0])

    def _placements(self, ports: Sequence[ArraySpec], shardings: Sequence[bytes]) -> list[Tiling]:
        if len(shardings) != len(ports):  # One for all, or none for all replicated.
            shardings = [shardings[0] if shardings else b""] * len(ports)
        return [
            tiling.of_sharding(sharding, len(port.shape.dims), self._count)
            for port, sharding in zip(ports, shardings, strict=True)
        ]

    def _place(self, ports: Sequence[ArraySpec], placements: Sequence[Tiling]) -> list[ArraySpec]:
        def placed(port: ArraySpec, where: Tiling) -> ArraySpec:
            layout_id = self._devices.layout_id((where, port.shape.element_type, port.shape.dims))
            return dataclasses.replace(port, layout_id=layout_id, tiling=where.native)

        return [*map(placed, ports, placements)]

    def build(self, stacks: Sequence[Tiling | None] = (), narrow: Narrow | None = None) -> Built:
        """`stacks` has the placement of each argument that is one. A part donates nothing."""
        aliases = {} if narrow else self._aliases
        narrow = narrow or (lambda _: (range(len(self._parameters)), range(len(self._results))))
        try:
            if any(stacks):
                raise NoGlobalView
            module, callbacks = self.reparse().module, list(self._callbacks)
            with module.context, ir.Location.unknown():
                self._check_signature()
                inputs, outputs = narrow(module)
                rewrite.fold_global(module, self._count, callbacks)
            placed = [self._results[i] for i in outputs]
        except NoGlobalView:
            module, callbacks = (
                partitioning.as_stablehlo(self._runnable_view()),
                list(self._callbacks),
            )
            with module.context, ir.Location.unknown():
                inputs, outputs = narrow(module)
                given = [(stacks[i] if stacks else None) or self._parameters[i] for i in inputs]
                asked = [self._results[i] for i in outputs]
                placed = rewrite.fold_partitioned(module, self._count, given, asked, callbacks)
        with module.context, ir.Location.unknown():
            rewrite.finish(module, aliases)
        xla.rename_module(module, self.description.name)
        guard = CallbackGuard() if lower_checks.are_among(callbacks) else None
        callbacks = guard.guard_callbacks(callbacks) if guard else callbacks
        executable = xla.compile_module(module, self._engine, self._options, callbacks)
        ports = [self.description.results[i] for i in outputs]
        loaded = self._loaded(executable, ports, placed, bool(callbacks))
        if guard:
            loaded = dataclasses.replace(loaded, runner=guard.guard_runner(loaded.runner))
        return Built(loaded, inputs, outputs)

    def load(self, machine_code: bytes) -> runner.Loaded:
        executable = xla.load_executable(machine_code, self._engine, self._options)
        return self._loaded(executable, self.description.results, self._results, False)

    def is_plain(self, module: ir.Module) -> bool:
        """Whether its results are sure to have their ports' forms, and it calls nothing back."""
        try:
            self._check_signature()
            return not self._callbacks and not survey.outermost_shard_maps(module, self._count)
        except NoGlobalView:
            return False

    def _check_signature(self) -> None:
        """The partitioner pads an array that its sharding does not divide."""
        ports = (*self.description.parameters, *self.description.results)
        for port, where in zip(ports, self._parameters + self._results, strict=True):
            if where.whole(port.shape.dims) != port.whole:
                raise NoGlobalView

    def _loaded(
        self,
        executable: xla.Executable,
        ports: Sequence[ArraySpec],
        placements: Sequence[Tiling],
        has_callbacks: bool,
    ) -> runner.Loaded:
        shapes, placed = [*map(_whole, ports, placements)], self._place(ports, placements)
        return runner.load(executable, self._engine, placed, shapes, has_callbacks=has_callbacks)

    def import_array(
        self, parameter: int, views: Sequence[_native.HostView], stacking: Sequence[int]
    ) -> object:
        port, where = self.description.parameters[parameter], self._parameters[parameter]
        if stacking:
            where = Tiling.stack(ReplicaClasses(indices(stacking).tobytes()), len(port.shape.dims))
        array = runner.upload(views, _whole(port, where), self._engine)
        return Stack(array, where) if stacking else array


def stacks_among(arguments: Sequence[Any]) -> tuple[Tiling | None, ...]:
    return tuple(each.placement if isinstance(each, Stack) else None for each in arguments)


def _whole(port: ArraySpec, where: Tiling) -> hlo.Shape:
    return dataclasses.replace(port.shape, dims=where.whole(port.shape.dims)).row_major()
