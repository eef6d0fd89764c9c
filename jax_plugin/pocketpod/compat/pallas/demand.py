"""Lists what a kernel allocates in VMEM and SMEM."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax._src import core
from jax._src.interpreters import partial_eval
from jax._src.pallas import core as pallas_core
from jax._src.state.types import AbstractRef

from pocketpod import dtypes
from pocketpod.compat.pallas import references
from pocketpod.compat.pallas.calls import Call, Parameter
from pocketpod.tpu.kernels import jaxprs
from pocketpod.tpu.kernels.capacity import SMEM, VMEM, Allocation, Demand

_MEMORIES = dict.fromkeys(("vmem", "default"), VMEM) | dict.fromkeys(
    ("smem", "index", "key", "error"), SMEM
)


def of(call: Call) -> Demand:
    allocations = [each for p in call.parameters for each in _of_parameter(call, p)]
    for memory in (VMEM, SMEM):
        allocations += _peak_finder(memory)(call.body)
    return Demand(call.name, allocations, call.options.vmem_limit_bytes)


def _of_parameter(call: Call, parameter: Parameter) -> Iterator[Allocation]:
    if not isinstance(parameter.aval, AbstractRef):
        return
    if parameter.operand is not None:
        side, array = "input", call.operands[parameter.operand]
    elif parameter.result is not None:
        side, array = "output", call.results[parameter.result]
    else:
        yield from _allocation(parameter.aval, parameter.name, "scratch")
        return
    if parameter.is_pipelined:
        block = parameter.block
        shape = pallas_core._get_block_shape(block.block_shape)
        details = {"shape": shape, "copies": _copies(call, block)}
        yield from _allocation(parameter.aval, parameter.name, f"{side} block", **details)
    elif parameter.result not in call.aliases:
        is_scoped = references.memory_of(array) != "vmem"
        yield from _allocation(parameter.aval, parameter.name, side, is_scoped=is_scoped)


def _copies(call: Call, block: Any) -> int:
    """Returns how many buffers the pipeline needs for a block. One that never moves needs one."""
    index_map = block.index_map_jaxpr.jaxpr
    _, is_used = partial_eval.dce_jaxpr(index_map, [True] * len(index_map.outvars))
    if all(size == 1 for size in itertools.compress(call.grid.grid, is_used)):
        return 1
    count = getattr(block.pipeline_mode, "buffer_count", 2)
    return int(min(count) if isinstance(count, tuple) else count)


def _allocation(aval: Any, name: str, role: str, **details: Any) -> Iterator[Allocation]:
    if memory := _MEMORIES.get(references.memory_of(aval)):
        stored = references.stored_type(aval)
        element = dtypes.name(np.dtype(stored.dtype))
        # Mosaic stores a bool as an int32.
        bits = 32 if element == "pred" else dtypes.bits(element)
        yield Allocation(
            name, memory, element, bits, role=role, **{"shape": stored.shape} | details
        )


def _peak_finder(memory: str) -> Callable[[core.Jaxpr], list[Allocation]]:
    """Returns a function that lists a jaxpr's own allocations when `memory` is at its fullest."""
    known: dict[core.Jaxpr, list[Allocation]] = {}

    def allocated(aval: Any, name: str) -> list[Allocation]:
        groups = (
            [each for member in group for each in _allocation(member, name, "scoped")]
            for group in references.groups_of(aval)
        )
        return [each for each in max(groups, key=_total) if each.memory == memory]

    def peak(jaxpr: core.Jaxpr) -> list[Allocation]:
        if jaxpr in known:
            return known[jaxpr]
        alive: list[Allocation] = []
        fullest: list[Allocation] = []
        for equation in jaxpr.eqns:
            scoped = []
            if equation.primitive.name == "empty_ref":
                alive += allocated(equation.outvars[0].aval, "an empty_ref")
            elif equation.primitive.name == "run_scoped":
                scope = equation.params["jaxpr"]
                names = references.names_in(scope, [""] * len(scope.invars))
                for var, name in zip(scope.invars, names, strict=True):
                    scoped += allocated(var.aval, name)
            within = max(map(peak, jaxprs.inner(equation)), key=_total, default=[])
            fullest = max(fullest, alive + scoped + within, key=_total)
        return known.setdefault(jaxpr, fullest)

    return peak


def _total(allocations: Sequence[Allocation]) -> int:
    return sum(each.bytes for each in allocations)
