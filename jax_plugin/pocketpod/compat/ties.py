"""The primitive behind `shard_alike`, for every backend.

It takes arrays with a label for each dimension, returns them unchanged, and ties the shardings of
dimensions that have the same label.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax._src import config, core, dispatch, source_info_util
from jax._src.interpreters import ad, batching, mlir
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo, sdy

from pocketpod import _native
from pocketpod.compat import hooks
from pocketpod.compat.lowering_caches import GROUPS_SO_FAR
from pocketpod.compat.patching import Feature
from pocketpod.compat.xla import IMPLIED_MEMBER

Labels = tuple[tuple[int, ...], ...]
"""Each array has a number for each of its dimensions."""

_HAS_GSPMD = hasattr(mlir, "wrap_with_full_to_shard_op")

_tie_p = core.Primitive("tie_shardings")
_tie_p.multiple_results = True


def tie(arrays: Sequence[Any], labels: Labels, *, implied: bool = False) -> list[Any]:
    return list(_tie_p.bind(*arrays, labels=labels, implied=implied))


def define_outside_jit(move: Callable[[Sequence[Any], Labels], list[Any] | None]) -> None:
    """Says how to tie concrete arrays. If `move` returns None, a program of their own ties them."""

    def run(*arrays: Any, labels: Labels, implied: bool) -> Any:
        moved = move(arrays, labels)
        return moved or dispatch.apply_primitive(_tie_p, *arrays, labels=labels, implied=True)

    _tie_p.def_impl(run)


def _tie_beside(
    anchors: Sequence[Any], anchor_labels: Labels, derivatives: Sequence[Any], labels: Labels
) -> list[Any]:
    """Ties the derivatives that are not zero to each other, and to `anchors`."""
    present = [i for i, value in enumerate(derivatives) if not isinstance(value, ad.Zero)]
    tied = list(derivatives)
    if present:
        arrays = [*anchors, *(derivatives[i] for i in present)]
        results = tie(arrays, (*anchor_labels, *(labels[i] for i in present)), implied=True)
        for i, result in zip(present, results[len(anchors) :], strict=True):
            tied[i] = result
    return tied


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, labels: Labels, implied: bool) -> Any:
    # With the primals as anchors, a gradient is sharded like its parameter even if nothing that it
    # is computed from is. One for each set of labels is enough.
    results = tie(primals, labels, implied=implied)
    anchors = dict(zip(labels[::-1], results[::-1], strict=True))
    return results, _tie_beside([*anchors.values()], tuple(anchors), tangents, labels)


def _transpose(cotangents: Sequence[Any], *arguments: Any, labels: Labels, **_: bool) -> list[Any]:
    known = [i for i, argument in enumerate(arguments) if not ad.is_undefined_primal(argument)]
    anchors, anchor_labels = [arguments[i] for i in known], tuple(labels[i] for i in known)
    tied = _tie_beside(anchors, anchor_labels, cotangents, labels)
    return [None if i in known else cotangent for i, cotangent in enumerate(tied)]


def _batch(
    arrays: Sequence[Any], axes: Sequence[int | None], *, labels: Labels, implied: bool
) -> Any:
    new = 1 + max(itertools.chain(*labels), default=0)
    labels = tuple(
        own if axis is None else (*own[:axis], new, *own[axis:])
        for own, axis in zip(labels, axes, strict=True)
    )
    return tie(arrays, labels, implied=implied), axes


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, labels: Labels, implied: bool) -> list[Any]:
    place: Any = ctx.module_context.axis_context
    if hasattr(place, "manual_axes") and set(place.manual_axes) >= set(place.mesh.axis_names):
        return list(values)
    is_shardy = config.use_shardy_partitioner.value or not _HAS_GSPMD
    # Shardy aborts on a member that is an argument of a shard_map's body, and copies a constant for
    # each of its uses. The members are copies, to which neither applies.
    results = [*map(_open_copy if is_shardy else _older_open_copy, values)]
    # A PRNG key has one more dimension in memory, which is never cut.
    physical = [
        [*own, *(-length for length in value.type.shape[len(own) :])]
        for own, value in zip(labels, values, strict=True)
    ]
    for parts in _native.plan_ties(physical):
        group = _new_group(ctx)
        for i, dim in parts:
            value = results[i] if dim is None else _keep_only(dim, results[i], ctx.avals_in[i])
            op = (
                sdy.ShardingGroupOp(value, group)
                if is_shardy
                else _older_constraint(value, f"{{unknown shard_as {group}}}")
            )
            if implied:
                op.attributes[IMPLIED_MEMBER] = ir.UnitAttr.get()
    return results


def _open_copy(value: Any) -> Any:
    dimensions = [sdy.DimensionShardingAttr.get([], is_closed=False)] * value.type.rank
    sharding = sdy.TensorShardingAttr.get(sdy.MeshAttr.get([]), dimensions)
    return sdy.sharding_constraint(value, sharding)


def _older_open_copy(value: Any) -> Any:
    op = _older_constraint(value, "{replicated}")
    dims = ",".join(map(str, range(value.type.rank)))
    op.attributes["backend_config"] = ir.StringAttr.get(f"unspecified_dims=[{dims}]")
    return op.result


def _keep_only(dim: int, value: Any, aval: Any) -> Any:
    """Returns a vector that has the sharding of one dimension of `value`. Nothing computes it."""
    element = value.type.element_type
    reduce = hlo.ReduceOp(
        [ir.RankedTensorType.get([value.type.shape[dim]], element)],
        [value],
        [mlir.ir_constant(np.zeros((), core.physical_aval(aval).dtype))],
        mlir.dense_int_array([other for other in range(value.type.rank) if other != dim]),
    )
    body = reduce.regions[0].blocks.append(*[ir.RankedTensorType.get([], element)] * 2)
    with ir.InsertionPoint(body):
        hlo.return_([hlo.add(*body.arguments)])
    return reduce.result


def _older_constraint(value: Any, sharding: str) -> Any:
    op = hlo.CustomCallOp([value.type], [value], "Sharding", has_side_effect=ir.BoolAttr.get(True))
    op.attributes["mhlo.sharding"] = ir.StringAttr.get(sharding)
    return op


def _new_group(ctx: mlir.LoweringRuleContext) -> int:
    """Returns a group id that depends on this module alone, and that its callers will not use."""
    module = ctx.module_context
    count = module.cached_primitive_lowerings.get(GROUPS_SO_FAR, 0)
    module.cached_primitive_lowerings[GROUPS_SO_FAR] = count + 1
    name = module.module.operation.attributes["sym_name"]
    facts = f"{name} {count}"
    if module.lowering_parameters.for_export:  # One module may call many, with the same names.
        functions = (op for op in module.module.body.operations if "arg_attrs" in op.attributes)
        signature = next((op.attributes["arg_attrs"] for op in functions), None)
        facts += f" {signature} {ctx.avals_in} {ir.Location.current}"
    return int.from_bytes(hashlib.sha256(facts.encode()).digest()[:7])


_tie_p.def_abstract_eval(lambda *avals, **_: avals)
ad.primitive_jvps[_tie_p] = _jvp
ad.primitive_transposes[_tie_p] = _transpose
batching.primitive_batchers[_tie_p] = _batch
mlir.register_lowering(_tie_p, _lower, cacheable=False)
hooks.INSTALLER.enable(Feature.SHARD_ALIKE)
source_info_util.register_exclusion(str(Path(__file__).parents[1] / "sharding"))
