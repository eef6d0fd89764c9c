"""All that JAX may ask about a program. It mirrors ProgramInfo in xla_plugin/runtime/engine.h."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir.dialects import sdy

from pocketpod import _native, hlo
from pocketpod.analysis.context import Mesh, Note
from pocketpod.analysis.memory import usage
from pocketpod.compat import xla
from pocketpod.compiler.program import Program
from pocketpod.errors import error


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """A parameter or a result, as each device sees it."""

    shape: hlo.Shape
    whole: tuple[int, ...]
    memory_kind: str
    name: str
    donated: bool = False
    layout_id: int = -1
    """This and what follows are the executor's to fill in."""
    tiling: _native.Tiling | None = None
    skipped: bool = False


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    fingerprint: str
    replicas: int
    partitions: int
    device_ids: Sequence[int]
    parameters: Sequence[ArraySpec]
    results: Sequence[ArraySpec]
    costs: Mapping[str, float]
    device_memory: usage.Memory
    host_memory: usage.Memory
    compile_options: bytes
    device_assignment: bytes
    hlo_module_with_config: bytes
    parameter_shardings: Sequence[bytes]
    result_shardings: Sequence[bytes]
    meshes: Sequence[Mesh]
    notes: Sequence[Note]
    other_view: bytes
    """The partitioned view, unless that is the module above."""
    stats_index: int = -1
    code_bytes: int = 0
    machine_bytes: int = 0
    may_block: bool = False
    is_dry: bool = False
    has_callbacks: bool = False
    cross_host_fingerprint: str = ""
    origin: str = ""
    """These three are only for a program that spans hosts."""

    def view(self) -> hlo.Message:
        if self.other_view:
            return hlo.message("HloModuleProto").FromString(self.other_view)
        return hlo.from_config(self.hlo_module_with_config)


def describe(
    source: Program, module: hlo.Message, view: hlo.Message, costs: Mapping[str, float]
) -> Description:
    """Describes `source` by `module`, the HloModuleProto that one device runs, and by its view."""
    shapes = module.host_program_shape
    if any(map(hlo.has_tiles, (*shapes.parameters, shapes.result))):
        raise error(
            "UNIMPLEMENTED",
            f"{source.name} asks for a layout with tiles, and on pocketpod a layout is only an "
            "order of dimensions. Leave out `tiling`.",
        )
    inputs, outputs = xla.signature(source.module)
    donated = {alias.parameter_number for alias in module.input_output_alias.entries}
    names = _parameter_names(view)
    pieces = itertools.chain.from_iterable(map(hlo.leaves, shapes.parameters))
    parameters = [
        ArraySpec(shape, each.dims, each.memory_kind, names.get(i, f"argument {i}"), i in donated)
        for i, (shape, each) in enumerate(zip(pieces, inputs, strict=True))
    ]
    results = [
        ArraySpec(shape, each.dims, each.memory_kind, f"{each.name or 'result'} of {source.name}")
        for shape, each in zip(hlo.leaves(shapes.result), outputs, strict=True)
    ]
    device_memory, host_memory = usage.estimate(view, parameters, results, source.device_count)
    result_shardings = (
        [module.spmd_output_sharding] if module.HasField("spmd_output_sharding") else []
    )
    return Description(
        name=source.name,
        fingerprint=source.fingerprint(),
        replicas=source.replicas,
        partitions=source.partitions,
        device_ids=source.device_ids,
        parameters=parameters,
        results=results,
        costs=costs,
        device_memory=device_memory,
        host_memory=host_memory,
        compile_options=source.options,
        device_assignment=source.assignment,
        hlo_module_with_config=hlo.with_config(module, source.replicas, source.partitions),
        parameter_shardings=_flatten(module.spmd_parameters_shardings),
        result_shardings=_flatten(result_shardings),
        meshes=[*_meshes(source)] if source.device_count > 1 else (),
        notes=source.notes,
        other_view=b"" if view is module else view.SerializeToString(),
    )


def moved(described: Description, source: Program) -> Description:
    """That of `source`, which differs from the `described` program only in its devices."""
    return dataclasses.replace(
        described,
        fingerprint=source.fingerprint(),
        device_ids=source.device_ids,
        compile_options=source.options,
        device_assignment=source.assignment,
    )


def _meshes(source: Program) -> Iterator[Mesh]:
    """Those that have all of its devices."""
    for op in source.module.body.operations:
        if op.operation.name == "sdy.mesh":
            dialect: Any = sdy
            mesh = dialect.MeshAttr(op.attributes["mesh"])
            axes = [dialect.MeshAxisAttr(axis) for axis in mesh.axes]
            sizes = tuple(axis.size for axis in axes)
            if math.prod(sizes) == source.device_count:
                yield Mesh(tuple(axis.name for axis in axes), sizes, tuple(mesh.device_ids))


def _parameter_names(module: hlo.Message) -> dict[int, str]:
    """Their paths in the function's arguments, such as "state.mu['up']"."""
    return {
        each.parameter_number: each.metadata.op_name.replace("\\'", "'")
        for each in hlo.entry(module).instructions
        if each.opcode == "parameter" and each.metadata.op_name
    }


def _flatten(shardings: Iterable[hlo.Message]) -> list[bytes]:
    return [
        leaf.SerializeToString()
        for sharding in shardings
        for leaf in (sharding.tuple_shardings if sharding.type == sharding.TUPLE else [sharding])
    ]
