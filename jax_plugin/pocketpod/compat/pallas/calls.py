"""The two primitives that call a kernel, `pallas_call` and `mpmd_map`, in one form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jax._src import core
from jax._src.pallas.mosaic import core as tpu_core

from pocketpod.compat.pallas import references


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One of the references that the kernel's body takes."""

    name: str
    aval: Any
    operand: int | None = None
    result: int | None = None
    """Scratch has neither an operand nor a result."""
    block: Any = None
    """The reference's `BlockMapping`, or None for scratch, prefetched scalars or no grid."""

    @property
    def is_pipelined(self) -> bool:
        """Whether the body sees a copy of a block, and not the array itself."""
        stays = references.memory_of(self.aval) in ("any", "hbm", "host", "memoryspace.host")
        return self.block is not None and not stays and not references.is_semaphore(self.aval)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    body: core.Jaxpr
    parameters: Sequence[Parameter]
    operands: Sequence[Any]
    results: Sequence[Any]
    """The operands and the results are the abstract values of whole arrays, and not of blocks."""
    aliases: Mapping[int, int]
    """Maps the index of each aliased result to the index of the operand whose buffer it takes."""
    options: Any
    """The `CompilerParams`."""
    grid: Any
    """The `GridMapping`, or None if the kernel is on a mesh of cores."""
    meshes: Sequence[Any]

    @classmethod
    def read(cls, operands: Sequence[Any], params: Mapping[str, Any]) -> Self:
        body, grid = (params.get("jaxprs") or [params["jaxpr"]])[0], params.get("grid_mapping")
        results, options = params["out_avals"], params["compiler_params"]
        # The sizes of a dynamic grid are the first operands, and the body does not get them.
        first = grid.num_dynamic_grid_bounds if grid else 0
        places: list[dict[str, Any]] = [{"operand": i} for i in range(first, len(operands))]
        places += [{"result": i} for i in range(len(results))]
        fallbacks = [f"input {i}" for i in range(len(operands) - first)]
        fallbacks += [f"output {i}" for i in range(len(results))]
        scratch = len(body.invars) - len(places)
        names = references.names_in(body, fallbacks + [f"scratch {i}" for i in range(scratch)])
        places += [{} for _ in range(scratch)]
        if grid and grid.grid:
            for place, block in zip(places[grid.slice_block_ops], grid.block_mappings, strict=True):
                place["block"] = block
        named = zip(names, body.invars, places, strict=True)
        return cls(
            params.get("name") or body.debug_info.func_name,
            body,
            [Parameter(name, var.aval, **place) for name, var, place in named],
            operands,
            results,
            {out: first + i for i, out in dict(params["input_output_aliases"]).items()},
            options if isinstance(options, tpu_core.CompilerParams) else tpu_core.CompilerParams(),
            grid,
            params.get("meshes") or (),
        )

    @property
    def is_for_sparse_cores(self) -> bool:
        return any("Subcore" in type(mesh).__name__ for mesh in self.meshes)
