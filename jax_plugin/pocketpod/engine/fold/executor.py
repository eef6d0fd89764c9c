"""Compiles a folded program, and takes its arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from pocketpod import _native, hlo
from pocketpod.compat import xla
from pocketpod.engine import partition, runner, spmd
from pocketpod.engine.description import Description, Port
from pocketpod.engine.devices import Devices
from pocketpod.engine.fold import placement, rewrite, survey
from pocketpod.engine.fold.errors import NoGlobalView, Unfoldable
from pocketpod.engine.fold.placement import Placement
from pocketpod.engine.fold.slots import Slots, indices
from pocketpod.engine.serialization import Compiled
from pocketpod.engine.source import Source
from pocketpod.errors import error

_MAX_KEPT_VARIANTS = 16


def prepare(source: Source, devices: Devices, stored: Compiled | None = None) -> runner.Prepared:
    """Folds and compiles `source`, unless an earlier compile has `stored` the outcome."""
    if source.replicas > 1:
        raise Unfoldable("its replicas, where JAX's programs have partitions")
    (device,) = devices.first(1)
    if stored is None:
        survey.refuse_unfoldable(source.module, source.callbacks)
        view = partition.view(source, device)
    else:
        view = hlo.message("HloModuleProto").FromString(stored.view)
    described = partition.describe(source, view, device)
    program = _Program(source, described, view, devices)
    built = program.load(stored.machine_code) if stored else program.build()

    described = dataclasses.replace(
        described,
        parameters=program.place(described.parameters, program.parameters),
        results=built.runner.results,
        may_block=built.may_block,
    )
    view_bytes = view.SerializeToString()

    def compiled() -> Compiled:
        is_storable = built.runner.results == program.asked_results and not built.has_callbacks
        return Compiled("fold", built.serialize() if is_storable else b"", view_bytes)

    executor = runner.Executor(built.runner, program.import_array, program.adapt)
    return runner.Prepared(described, executor, compiled)


@dataclasses.dataclass(frozen=True)
class _Stack:
    """An argument whose replicas differ."""

    array: jax.Array
    placement: Placement


class _Program:
    """One program, of which arguments with differing replicas need variants."""

    def __init__(
        self, source: Source, described: Description, view: hlo.Message, devices: Devices
    ) -> None:
        self._reparse = source.reparser()
        self._described = described
        self._devices = devices
        self._engine = devices.first(1)
        self._count = source.device_count
        self._options = xla.for_one_device(source.options, self._engine[0])
        self._aliases = {
            alias.parameter_number: (alias.output_shape_index or [0])[0]
            for alias in view.input_output_alias.entries
        }
        self.parameters = self._placements(described.parameters, described.parameter_shardings)
        self._results = self._placements(described.results, described.result_shardings)
        self.asked_results = self.place(described.results, self._results)
        self._variants: dict[tuple[Placement, ...], runner.Runner] = {}

    def _placements(self, ports: Sequence[Port], shardings: Sequence[bytes]) -> list[Placement]:
        if len(shardings) != len(ports):  # One for all, or none for all replicated.
            shardings = [shardings[0] if shardings else b""] * len(ports)
        return [
            placement.of_sharding(sharding, len(port.shape.dims), self._count)
            for port, sharding in zip(ports, shardings, strict=True)
        ]

    def place(self, ports: Sequence[Port], placements: Sequence[Placement]) -> list[Port]:
        def placed(port: Port, where: Placement) -> Port:
            form = self._devices.form((where, port.shape.element_type, port.shape.dims))
            return dataclasses.replace(port, form=form, tiling=where.tiling)

        return [*map(placed, ports, placements)]

    def build(self) -> runner.Loaded:
        source = self._reparse()
        callbacks = list(source.callbacks)
        try:
            with source.module.context, ir.Location.unknown():
                self._check_signature(source.module)
                rewrite.fold_global(source.module, self._count, callbacks)
        except NoGlobalView:
            return self._build_partitioned(self.parameters)
        return self._compile(source.module, self._results, callbacks)

    def load(self, machine_code: bytes) -> runner.Loaded:
        if not machine_code:
            return self.build()
        executable = xla.load_executable(machine_code, self._engine, self._options)
        return self._loaded(executable, self._results, has_callbacks=False)

    def _check_signature(self, module: ir.Module) -> None:
        """The partitioner pads an array that its sharding does not divide."""
        main: Any = ir.SymbolTable(module.operation)["main"]
        ports = (*self._described.parameters, *self._described.results)
        types = (*main.type.inputs, *main.type.results)
        for port, where, type_ in zip(ports, self.parameters + self._results, types, strict=True):
            if not port.shape.is_token and where.whole(port.shape.dims) != tuple(type_.shape):
                raise NoGlobalView

    def _build_partitioned(self, parameters: Sequence[Placement]) -> runner.Loaded:
        source = self._reparse()
        # The partitioned view has already called these.
        rewrite.remove_ops(source.module, frozenset(["InspectSharding"]))
        module = partition.per_device_module(source, self._engine[0])
        callbacks = list(source.callbacks)
        with module.context, ir.Location.unknown():
            results = rewrite.fold_partitioned(
                module, self._count, parameters, self._results, callbacks
            )
        return self._compile(module, results, callbacks)

    def _compile(
        self, module: ir.Module, results: Sequence[Placement], callbacks: Sequence[object]
    ) -> runner.Loaded:
        with module.context, ir.Location.unknown():
            rewrite.finish(module, self._aliases)
        xla.rename_module(module, self._described.name)
        executable = xla.compile_module(module, self._engine, self._options, callbacks)
        return self._loaded(executable, results, has_callbacks=bool(callbacks))

    def _loaded(
        self, executable: xla.Executable, results: Sequence[Placement], *, has_callbacks: bool
    ) -> runner.Loaded:
        ports = self._described.results
        shapes = [*map(_whole, ports, results)]
        placed = self.place(ports, results)
        return runner.load(executable, self._engine, placed, shapes, has_callbacks=has_callbacks)

    def import_array(
        self, parameter: int, views: Sequence[_native.HostView], stacking: Sequence[int]
    ) -> object:
        port, where = self._described.parameters[parameter], self.parameters[parameter]
        if stacking:
            where = Placement.stack(Slots(indices(stacking).tobytes()), len(port.shape.dims))
        array = runner.upload(views, _whole(port, where), self._engine)
        return _Stack(array, where) if stacking else array

    def adapt(self, arguments: Sequence[Any]) -> tuple[runner.Runner, list[jax.Array]]:
        placements = tuple(
            argument.placement if isinstance(argument, _Stack) else usual
            for argument, usual in zip(arguments, self.parameters, strict=True)
        )
        variant = self._variants.get(placements)
        if variant is None:
            try:
                variant = self._build_partitioned(placements).runner
            except Unfoldable as cause:
                raise error(
                    "UNIMPLEMENTED",
                    f"{self._described.name} got an argument whose replicas differ, and cannot be "
                    f"folded for that because of {cause}. Give its replicas the same values, or on "
                    f"at most {spmd.MAX_DEVICES} devices try the mode spmd.",
                ) from None
            if len(self._variants) >= _MAX_KEPT_VARIANTS:
                self._variants.clear()
            self._variants[placements] = variant
        return variant, [each.array if isinstance(each, _Stack) else each for each in arguments]


def _whole(port: Port, where: Placement) -> hlo.Shape:
    dims = where.whole(port.shape.dims)
    return hlo.Shape(port.shape.element_type, dims, tuple(reversed(range(len(dims)))))
