"""Runs an outlined program call by call, so that each of its functions is compiled once."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from pocketpod import hlo
from pocketpod.compat import xla
from pocketpod.compiler.outlining import Call, Outline
from pocketpod.executors import xla_cpu
from pocketpod.executors.dry import pruning
from pocketpod.executors.dry.flow import Dataflow
from pocketpod.executors.fold import rewrite
from pocketpod.executors.fold.program import FoldedProgram
from pocketpod.executors.interface import CompileRequest, Runner


class _Part(NamedTuple):
    """The compiled part of a function that computes some of its outputs."""

    runner: Runner
    inputs: Sequence[int]
    outputs: Sequence[int]


class OutlinedProgram:
    """Computes the results of an outline. Arguments that are None are uncomputed."""

    def __init__(self, outline: Outline, request: CompileRequest, whole: FoldedProgram) -> None:
        self._outline, self._settings = outline, request.settings
        self._devices, self._device_count = request.devices(1), request.program.options.device_count
        self._options = xla.for_one_device(request.program.options.serialized, self._devices[0])
        self._part = functools.cache(self._build_part)
        self._uncomputed = functools.cache(self._find_uncomputed)
        # The usual case is worked out now, since a new MLIR context costs more than a function.
        context = request.program.module.context
        modules = [ir.Module.parse(function.bytecode, context) for function in outline.functions]
        self.is_plain = all(map(whole.is_plain, modules))
        """The same as `whole.is_plain`, for which the functions are quicker to read than main."""
        self._known_outputs: dict[tuple[int, tuple[int, ...]], set[int]] = {
            (i, ()): self._find_computable_outputs(module, ()) for i, module in enumerate(modules)
        }

    def computable(self, arguments: Sequence[Any]) -> list[int]:
        uncomputed = self._uncomputed(_missing(arguments))
        return [i for i, value in enumerate(self._outline.results) if value not in uncomputed]

    def compute(self, results: Sequence[int], arguments: Sequence[Any]) -> list[jax.Array]:
        """Returns the ready arrays of these `computable` results."""
        uncomputed = self._uncomputed(_missing(arguments))
        goals = [self._outline.results[i] for i in results]
        needed, steps = {*goals}, []
        for call in reversed(self._outline.calls):
            if not needed.isdisjoint(call.outputs):
                part = self._part_of(call, needed, uncomputed)
                needed.update(call.inputs[i] for i in part.inputs)
                steps.append((call, part))
        values = dict(enumerate(arguments))
        for call, (runner, inputs, outputs) in reversed(steps):
            run = runner.start([values[call.inputs[i]] for i in inputs], False)
            for i, array in zip(outputs, runner.take_results(run), strict=True):
                values[call.outputs[i]] = array.block_until_ready()
        return [values[goal] for goal in goals]

    def _part_of(self, call: Call, needed: Collection[int], uncomputed: Collection[int]) -> _Part:
        # A part has all keys and scalars or none, or else each use of them would take a compile.
        positions = self._outline.functions[call.function].positions
        asked = {positions[i] for i, value in enumerate(call.outputs) if value in needed}
        outputs = tuple(i for i, position in enumerate(positions) if position in asked)
        return self._part(call.function, _indices_among(call.inputs, uncomputed), outputs)

    def _find_uncomputed(self, parameters: tuple[int, ...]) -> set[int]:
        uncomputed = {*parameters}
        for call in self._outline.calls:
            kept = self._computable_outputs(call.function, _indices_among(call.inputs, uncomputed))
            uncomputed.update(value for i, value in enumerate(call.outputs) if i not in kept)
        return uncomputed

    def _computable_outputs(self, function: int, uncomputed: tuple[int, ...]) -> set[int]:
        if (key := (function, uncomputed)) not in self._known_outputs:
            module = xla.from_bytecode(self._outline.functions[function].bytecode)
            self._known_outputs[key] = self._find_computable_outputs(module, uncomputed)
        return self._known_outputs[key]

    def _find_computable_outputs(self, module: ir.Module, uncomputed: tuple[int, ...]) -> set[int]:
        with module.context, ir.Location.unknown():
            return {*Dataflow(module, self._settings.dry_limit, uncomputed).computable()}

    def _build_part(
        self, function: int, uncomputed: tuple[int, ...], outputs: tuple[int, ...]
    ) -> _Part:
        module = xla.from_bytecode(self._outline.functions[function].bytecode)
        with module.context, ir.Location.unknown():
            flow = Dataflow(module, self._settings.dry_limit, uncomputed)
            inputs, kept = pruning.prune(flow, outputs, with_effects=False)
            rewrite.fold_global(module, self._device_count, self._settings.fold_batch_limit, [])
            rewrite.finish(module, {})
        compiled = xla_cpu.CpuExecutable(module, self._devices, self._options)
        signature = hlo.message("HloModuleProto").FromString(compiled.optimized_hlo())
        shapes = [*hlo.leaves(signature.host_program_shape.result)]
        return _Part(compiled.runner((), shapes), inputs, kept)


def _missing(arguments: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, argument in enumerate(arguments) if argument is None)


def _indices_among(values: Sequence[int], chosen: Collection[int]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(values) if value in chosen)
