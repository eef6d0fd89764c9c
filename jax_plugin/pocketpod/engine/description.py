"""All that JAX may ask about a program. It mirrors ProgramInfo in xla_plugin/runtime/engine.h."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from pocketpod import _native, hlo
from pocketpod.compat import xla
from pocketpod.engine.source import Source
from pocketpod.errors import error


@dataclasses.dataclass(frozen=True)
class Port:
    """A parameter or a result, as each device sees it."""

    shape: hlo.Shape
    memory_kind: str
    donated: bool
    form: int = -1
    """This and the tiling are the executor's to fill in."""
    tiling: _native.Tiling | None = None


@dataclasses.dataclass(frozen=True)
class MemoryUse:
    arguments: int
    outputs: int
    aliased: int
    temporaries: int = 0
    code: int = 0


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    fingerprint: str
    replicas: int
    partitions: int
    device_ids: Sequence[int]
    parameters: Sequence[Port]
    results: Sequence[Port]
    costs: Mapping[str, float]
    device_memory: MemoryUse
    host_memory: MemoryUse
    compile_options: bytes
    device_assignment: bytes
    hlo_module_with_config: bytes
    parameter_shardings: Sequence[bytes]
    result_shardings: Sequence[bytes]
    may_block: bool = False
    calls_back: bool = False
    joint_fingerprint: str = ""
    origin: str = ""
    """These three are only for a program that spans hosts."""

    @property
    def peak_bytes(self) -> int:
        use = self.device_memory
        return use.arguments + use.outputs - use.aliased + use.temporaries


def describe(
    source: Source,
    module: hlo.Message,
    *,
    costs: Mapping[str, float],
    temporary_bytes: int,
    code_bytes: int = 0,
) -> Description:
    """Describes `source` by `module`, the HloModuleProto that one device would run."""

    def ports(shapes: Iterable[hlo.Shape], kinds: list[str], donated: set[int]) -> list[Port]:
        padded_kinds = itertools.chain(kinds, itertools.repeat("device"))
        return [
            Port(shape, kind, i in donated)
            for i, (shape, kind) in enumerate(zip(shapes, padded_kinds, strict=False))
        ]

    signature = module.host_program_shape
    if any(map(hlo.has_tiles, (*signature.parameters, signature.result))):
        raise error(
            "UNIMPLEMENTED",
            f"{source.name} asks for a layout with tiles, and on pocketpod a layout is only an "
            "order of dimensions. Leave out `tiling`.",
        )
    parameter_kinds, result_kinds = xla.memory_kinds(source.module)
    parameters = ports(
        itertools.chain.from_iterable(map(hlo.leaves, signature.parameters)),
        parameter_kinds,
        donated={alias.parameter_number for alias in module.input_output_alias.entries},
    )
    results = ports(hlo.leaves(signature.result), result_kinds, donated=set())

    def memory_use(*, on_device: bool) -> MemoryUse:
        def total(of: Iterable[Port]) -> int:
            return sum(p.shape.bytes for p in of if (p.memory_kind == "device") == on_device)

        return MemoryUse(
            total(parameters), total(results), total(p for p in parameters if p.donated)
        )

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
        device_memory=dataclasses.replace(
            memory_use(on_device=True), temporaries=temporary_bytes, code=code_bytes
        ),
        host_memory=memory_use(on_device=False),
        compile_options=source.options,
        device_assignment=source.assignment,
        hlo_module_with_config=hlo.with_config(module, source.replicas, source.partitions),
        parameter_shardings=_flatten(module.spmd_parameters_shardings),
        result_shardings=_flatten(result_shardings),
    )


def moved(described: Description, source: Source) -> Description:
    """That of `source`, which differs from the `described` program only in its devices."""
    return dataclasses.replace(
        described,
        fingerprint=source.fingerprint(),
        device_ids=source.device_ids,
        compile_options=source.options,
        device_assignment=source.assignment,
    )


def _flatten(shardings: Iterable[hlo.Message]) -> list[bytes]:
    return [
        leaf.SerializeToString()
        for sharding in shardings
        for leaf in (sharding.tuple_shardings if sharding.type == sharding.TUPLE else [sharding])
    ]
