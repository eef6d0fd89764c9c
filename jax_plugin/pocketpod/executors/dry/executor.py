"""Runs the small part of a program, folded. None stands for an array that is not computed."""

import dataclasses
import enum
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy.typing as npt
from jax.extend.mlir import ir

from pocketpod.analysis.device_module import ArraySpec
from pocketpod.compat import xla
from pocketpod.errors import error
from pocketpod.executors.dry import pruning
from pocketpod.executors.dry.calls import OutlinedProgram
from pocketpod.executors.dry.flow import Dataflow
from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.program import FoldedProgram, Stack, Variant, stacks_among
from pocketpod.executors.fold.tiling import Tiling
from pocketpod.executors.interface import CompileRequest, Executable, Runner

_TINY_BYTES = 1 << 20
_MAX_DEFERRED_DEPTH = 32
_MAX_KEPT_VARIANTS = 16


def compile_program(request: CompileRequest) -> Executable:
    """Returns an executable that compiles when called, once it knows the uncomputed arguments."""
    try:
        program = FoldedProgram(request)
    except Unfoldable as cause:
        raise _refusal(request.program.name, cause) from None
    limit, outline = request.settings.dry_limit, request.program.outline
    outlined = outline and OutlinedProgram(outline, request, program)
    specializer = _Specializer(program, limit).specialize
    if outlined and outlined.is_plain:
        specializer = functools.partial(_specialize_outlined, outlined, program, specializer)
    return Executable(
        "",
        [dataclasses.replace(spec, skipped=_bytes(spec) > limit) for spec in program.parameters],
        Runner.without_work(program.results, _read),
        program.import_array,
        specialize=specializer,
        is_dry=True,
    )


class _Deferred:
    """A result that is computed when it is first needed.

    A large model has hundreds of weights that are small each, and many GB together. They come from
    a PRNG key or from nothing, and a dry run rarely looks at them.
    """

    def __init__(self, compute: Callable[[], Any], depth: int) -> None:
        self._lock = threading.Lock()
        self._compute: Callable[[], Any] | None = compute
        self._array: Any = None
        self.depth = depth
        """The length of the chain of deferred results, other than tiny ones, that this takes."""

    def get(self) -> Any:
        with self._lock:
            if self._compute is not None:
                self._array, self._compute, self.depth = self._compute(), None, 0
            return self._array


class _ArgumentState(enum.Enum):
    """Says how an argument is held, which decides what a call computes and what it defers."""

    UNCOMPUTED = enum.auto()
    TINY = enum.auto()
    DEFERRED = enum.auto()
    STORED = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Plan:
    uncomputed: tuple[int, ...]
    """The indices of the parameters that have no values."""
    has_work: bool
    now: tuple[int, ...]
    """The indices of the results to compute at once."""
    later: tuple[int, ...] = ()
    """The indices of the results to defer."""
    needed_later: Sequence[int] = ()
    """The indices of the parameters that the deferred results need."""


class _Specializer:
    def __init__(self, program: FoldedProgram, limit: int) -> None:
        self._program, self._limit = program, limit
        self._flow = functools.partial(Dataflow, limit=limit)
        self._plan = functools.lru_cache(_MAX_KEPT_VARIANTS)(self._make_plan)
        self._part = functools.lru_cache(_MAX_KEPT_VARIANTS)(self._build_part)

    def specialize(self, arguments: Sequence[Any]) -> tuple[Runner, list[jax.Array]]:
        plan = self._plan(tuple(map(_state, arguments, self._program.parameters)))
        specs, results = list(self._program.results), self._deferred(plan, arguments)
        if not plan.has_work:
            return _giving(specs, results), []

        part = self._part(plan.uncomputed, plan.now, stacks_among(arguments), True)
        inner = part.runner
        for i, spec in zip(part.results, inner.results, strict=True):
            specs[i] = spec

        def take_results(run: object) -> list[Any]:
            for i, array in zip(part.results, inner.take_results(run), strict=True):
                results[i] = array
            return results

        runner = dataclasses.replace(
            inner, take_results=take_results, is_ready=lambda _: False, read=_read, results=specs
        )
        return runner, [_array(arguments[i]) for i in part.parameters]

    def _deferred(self, plan: _Plan, arguments: Sequence[Any]) -> list[Any]:
        kept = {i: arguments[i] for i in plan.needed_later}
        depth = 1 + max((getattr(each, "depth", 0) for each in kept.values()), default=0)

        def compute(result: int) -> jax.Array:
            part = self._part(plan.uncomputed, (result,), (), False)
            steps = part.runner
            run = steps.start([_array(kept[i]) for i in part.parameters], False)
            return steps.take_results(run)[0].block_until_ready()

        results: list[Any] = [None] * len(self._program.results)
        for i in plan.later:
            results[i] = _Deferred(functools.partial(compute, i), depth)
        return results

    def _make_plan(self, states: tuple[_ArgumentState, ...]) -> _Plan:
        uncomputed = tuple(
            i for i, state in enumerate(states) if state is _ArgumentState.UNCOMPUTED
        )
        module, specs = self._program.copy().module, self._program.results
        with module.context, ir.Location.unknown():
            flow = self._flow(module, uncomputed=uncomputed)
            computable = tuple(i for i in flow.computable() if _bytes(specs[i]) <= self._limit)
            later = tuple(i for i in computable if _bytes(specs[i]) > _TINY_BYTES)
            if later and self._program.is_plain(module):
                now = tuple(sorted({*computable} - {*later}))
                needed_now = flow.parameters_in(flow.needed(now, with_effects=True))
                needed_later = flow.parameters_in(flow.needed(later, with_effects=False))
                # Deferring a result keeps its inputs, so it saves memory only if they are tiny.
                is_light = all(states[i] is not _ArgumentState.STORED for i in needed_later)
                if is_light and all(states[i] is _ArgumentState.TINY for i in needed_now):
                    return _Plan(uncomputed, bool(now), now, later, needed_later)
            return _Plan(uncomputed, bool(flow.needed(computable, with_effects=True)), computable)

    def _build_part(
        self,
        uncomputed: tuple[int, ...],
        results: tuple[int, ...],
        stacks: tuple[Tiling | None, ...],
        with_effects: bool,
    ) -> Variant:
        def prune(module: ir.Module) -> tuple[list[int], list[int]]:
            flow = self._flow(module, uncomputed=uncomputed)
            return pruning.prune(flow, results, with_effects=with_effects)

        try:
            return self._program.build(stacks, prune)
        except Unfoldable as cause:
            raise _refusal(self._program.name, cause) from None


def _specialize_outlined(
    outlined: OutlinedProgram,
    program: FoldedProgram,
    otherwise: Callable[[Sequence[Any]], tuple[Runner, list[jax.Array]]],
    arguments: Sequence[Any],
) -> tuple[Runner, list[jax.Array]]:
    """Defers all of an initializer's results, since each kind of them would take a compile."""
    if any(stacks_among(arguments)):
        return otherwise(arguments)
    arrays, specs = [*map(_array, arguments)], program.results
    computable = outlined.computable(arrays)
    # The tiny results are computed together, as they share the work of making their keys.
    tiny = [i for i in computable if _bytes(specs[i]) <= _TINY_BYTES]
    batch = _Deferred(lambda: dict(zip(tiny, outlined.compute(tiny, arrays), strict=True)), depth=0)

    def compute(result: int) -> jax.Array:
        return outlined.compute([result], arrays)[0]

    results = {i: _Deferred(functools.partial(compute, i), depth=1) for i in computable}
    results |= {i: _Deferred(functools.partial(lambda i: batch.get()[i], i), depth=0) for i in tiny}
    return _giving(specs, [*map(results.get, range(len(specs)))]), []


def _state(argument: Any, spec: ArraySpec) -> _ArgumentState:
    if argument is None:
        return _ArgumentState.UNCOMPUTED
    if isinstance(argument, _Deferred) and 0 < argument.depth < _MAX_DEFERRED_DEPTH:
        return _ArgumentState.DEFERRED
    is_tiny = _bytes(spec) <= _TINY_BYTES and not isinstance(argument, Stack)
    return _ArgumentState.TINY if is_tiny else _ArgumentState.STORED


def _array(argument: Any) -> Any:
    if isinstance(argument, _Deferred):
        return argument.get()
    return argument.array if isinstance(argument, Stack) else argument


def _read(array: Any, shard: int) -> tuple[npt.NDArray[Any], bool]:
    return xla.read(_array(array), shard)


def _giving(specs: Sequence[ArraySpec], arrays: list[Any]) -> Runner:
    """Returns a runner that runs nothing, and whose results are `arrays`."""
    return dataclasses.replace(Runner.without_work(specs, _read), take_results=lambda _: arrays)


def _bytes(spec: ArraySpec) -> int:
    return math.prod(spec.global_dims) * -(-spec.shape.bits // 8)


def _refusal(name: str, cause: Unfoldable) -> Exception:
    return error(
        "UNIMPLEMENTED", f"Dry mode cannot run the small part of {name} because of {cause}."
    )
