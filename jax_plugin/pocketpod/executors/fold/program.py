"""Folds and compiles a program, or a part of one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from pocketpod import _native, hlo
from pocketpod.analysis.device_module import ArraySpec
from pocketpod.compat import xla
from pocketpod.compiler import partitioning, pinning, pipeline
from pocketpod.compiler.replica_classes import ReplicaClasses, indices
from pocketpod.executors import xla_cpu
from pocketpod.executors.fold import foldability, rewrite
from pocketpod.executors.fold.errors import NeedsPartitioning, Unfoldable
from pocketpod.executors.fold.tiling import Tiling, of_sharding
from pocketpod.executors.interface import CompileRequest, Runner, layout_id

Prune = Callable[[ir.Module], tuple[Sequence[int], Sequence[int]]]
"""A function that removes ops, and returns which of main's parameters and results are left."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """An argument whose replicas differ. Its array has a row for each distinct shard."""

    array: jax.Array
    tiling: Tiling


@dataclasses.dataclass(frozen=True)
class Variant:
    """One compiled form of a folded program."""

    runner: Runner
    machine_code: Callable[[], bytes]
    parameters: Sequence[int]
    """The variant's parameters and results are given by their indices in the whole program."""
    results: Sequence[int]


class _Folded(NamedTuple):
    module: ir.Module
    callbacks: list[object]
    parameters: Sequence[int]
    results: Sequence[int]
    result_tilings: Sequence[Tiling]


class FoldedProgram:
    """Builds a program's variants: the default one, those for stacks, and parts for dry runs."""

    def __init__(self, request: CompileRequest) -> None:
        program = request.program
        if program.options.replicas > 1:
            raise Unfoldable("its replicas, where JAX's programs have partitions")
        self.name, self.copy = program.name, program.copier()
        self._callbacks, self._device_count = program.callbacks, program.options.device_count
        self._batch_limit, self._before_fold = (
            request.settings.fold_batch_limit,
            request.before_fold,
        )
        self._devices = request.devices(1)
        self._options = xla.for_one_device(program.options.serialized, self._devices[0])
        self._view = view = request.estimator.estimate().view
        self._is_view_runnable = request.estimator.is_view_of(program)
        self._parameter_tilings = self._tilings(view.parameters, view.parameter_shardings)
        self._result_tilings = self._tilings(view.results, view.result_shardings)
        self.parameters = [*map(_stored, view.parameters, self._parameter_tilings)]
        self.results = [*map(_stored, view.results, self._result_tilings)]

    def build(self, stacks: Sequence[Tiling | None] = (), prune: Prune | None = None) -> Variant:
        """Folds and compiles a variant.

        Args:
            stacks: for each argument its tiling if it is a stack, and otherwise None.
            prune: cuts the module down to a part, which then donates nothing.
        """
        donations = {} if prune else self._view.donations
        module, callbacks, inputs, outputs, tilings = self.fold(stacks, prune)
        with module.context, ir.Location.unknown():
            rewrite.finish(module, {parameter: result for result, parameter in donations.items()})
        xla.rename_module(module, self.name)
        compiled = xla_cpu.CpuExecutable(module, self._devices, self._options, callbacks)
        return self._variant(compiled, inputs, outputs, tilings)

    def fold(self, stacks: Sequence[Tiling | None] = (), prune: Prune | None = None) -> _Folded:
        """Does the part of `build` that may raise Unfoldable, and compiles nothing."""
        prune = prune or (lambda _: (range(len(self.parameters)), range(len(self.results))))
        folding = self._device_count, self._batch_limit
        try:
            if any(stacks) or self._is_padded:
                raise NeedsPartitioning
            module, callbacks = self.copy().module, list(self._callbacks)
            with module.context, ir.Location.unknown():
                inputs, outputs = prune(module)
                self._before_fold(module, callbacks)
                rewrite.fold_global(module, *folding, callbacks)
            tilings = [self._result_tilings[i] for i in outputs]
        except NeedsPartitioning:
            module, callbacks = self._partitioned_module(), list(self._callbacks)
            with module.context, ir.Location.unknown():
                inputs, outputs = prune(module)
                self._before_fold(module, callbacks)
                given = [
                    (stacks[i] if stacks else None) or self._parameter_tilings[i] for i in inputs
                ]
                asked = [self._result_tilings[i] for i in outputs]
                tilings = rewrite.fold_partitioned(module, *folding, given, asked, callbacks)
        return _Folded(module, callbacks, inputs, outputs, tilings)

    def load(self, machine_code: bytes) -> Variant:
        """Returns the default variant, from its saved machine code."""
        compiled = xla_cpu.CpuExecutable(machine_code, self._devices, self._options)
        inputs, outputs = range(len(self.parameters)), range(len(self.results))
        return self._variant(compiled, inputs, outputs, self._result_tilings)

    def is_plain(self, module: ir.Module) -> bool:
        """Returns whether the program has no host callbacks, and is sure to return no stack."""
        if self._callbacks or self._is_padded:
            return False
        try:
            return not foldability.outermost_shard_maps(module, self._device_count)
        except NeedsPartitioning:
            return False

    def import_array(
        self, parameter: int, views: Sequence[_native.HostView], stacking: Sequence[int]
    ) -> object:
        spec, tiling = self.parameters[parameter], self._parameter_tilings[parameter]
        if stacking:
            tiling = Tiling.stack(ReplicaClasses(indices(stacking).tobytes()), len(spec.shape.dims))
        array = xla_cpu.upload(views, _global_shape(spec, tiling), self._devices, copy=spec.donated)
        return Stack(array, tiling) if stacking else array

    def _partitioned_module(self) -> ir.Module:
        if self._is_view_runnable:
            return partitioning.as_stablehlo(self._view.serialized_proto())
        program = self.copy()
        if pinning.is_requested(program):
            program = pinning.pin(program, self._view)
        return partitioning.as_stablehlo(pipeline.partition(program))

    def _tilings(self, specs: Sequence[ArraySpec], shardings: Sequence[bytes]) -> list[Tiling]:
        # A single sharding applies to all, and none means replicated.
        if len(shardings) != len(specs):
            shardings = [shardings[0] if shardings else b""] * len(specs)
        return [
            of_sharding(sharding, len(spec.shape.dims), self._device_count)
            for spec, sharding in zip(specs, shardings, strict=True)
        ]

    @functools.cached_property
    def _is_padded(self) -> bool:
        """Whether the partitioner has padded an array that its sharding does not divide."""
        specs = (*self.parameters, *self.results)
        return any(
            tiling.global_dims(spec.shape.dims) != spec.global_dims
            for spec, tiling in zip(
                specs, self._parameter_tilings + self._result_tilings, strict=True
            )
        )

    def _variant(
        self,
        compiled: xla_cpu.CpuExecutable,
        inputs: Sequence[int],
        outputs: Sequence[int],
        tilings: Sequence[Tiling],
    ) -> Variant:
        specs = [self.results[i] for i in outputs]
        results, shapes = [*map(_stored, specs, tilings)], [*map(_global_shape, specs, tilings)]
        return Variant(compiled.runner(results, shapes), compiled.machine_code, inputs, outputs)


def stacks_among(arguments: Sequence[Any]) -> tuple[Tiling | None, ...]:
    return tuple(each.tiling if isinstance(each, Stack) else None for each in arguments)


def _stored(spec: ArraySpec, tiling: Tiling) -> ArraySpec:
    storage = tiling, spec.shape.element_type, spec.shape.dims
    return dataclasses.replace(spec, layout_id=layout_id(storage), tiling=tiling.native)


def _global_shape(spec: ArraySpec, tiling: Tiling) -> hlo.Shape:
    return dataclasses.replace(spec.shape, dims=tiling.global_dims(spec.shape.dims)).row_major()
