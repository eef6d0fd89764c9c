"""`lax.ragged_all_to_all`, which XLA:CPU lacks, in terms of the collectives that it has."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax._src.interpreters import mlir

from pocketpod.compat import emulation, ragged_checks

PRIMITIVE = ragged_checks.PRIMITIVE
_ATTRIBUTES = ("api_version", "backend_config", "call_target_name")


def lower(
    rule: Callable[..., Any], ctx: mlir.LoweringRuleContext, *args: Any, **params: Any
) -> Any:
    (result,) = rule(ctx, *args, **params)
    op = result.owner
    emulation.mark(ctx, {name: op.attributes[name] for name in _ATTRIBUTES})
    op.erase()
    with config._check_vma(False):
        return mlir.lower_fun(functools.partial(_exchange, **params), False)(ctx, *args)


def _exchange(
    operand: jax.Array,
    output: jax.Array,
    input_offsets: jax.Array,
    send_sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
    *,
    axis_name: Hashable,
    axis_index_groups: Sequence[Sequence[int]] | None,
) -> jax.Array:
    """Emulates the op. Each row of the output looks up the row that is sent to it, if any."""
    if operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        raise ValueError(
            f"ragged_all_to_all cannot send rows of {jax.typeof(operand)} into "
            f"{jax.typeof(output)}. They may differ only in their first dimension."
        )
    operands = lax.all_gather(operand, axis_name, axis_index_groups=axis_index_groups)
    plans = (input_offsets, send_sizes, output_offsets, recv_sizes)
    if any(len(each) != len(send_sizes) or len(each) % len(operands) for each in plans):
        raise ValueError(
            "The offsets and sizes of ragged_all_to_all need one length, a multiple of its "
            f"{len(operands)} devices. They have {', '.join(str(len(each)) for each in plans)}."
        )
    # Each slice is known by its slot in the sender's arrays, and by that in the receiver's.
    slots = jnp.arange(len(send_sizes))
    plan = jnp.stack([slots, *(each.astype(int) for each in plans[:3])], axis=1)
    plan = lax.all_to_all(plan, axis_name, 0, 0, axis_index_groups=axis_index_groups, tiled=True)

    order = jnp.argsort(plan[:, 3])
    sent_from, sources, sizes, starts = plan[order].T
    slices_per_device = len(plan) // len(operands)
    senders = order // slices_per_device
    ends = lax.cummax(jnp.where(sizes > 0, starts + sizes, 0))
    is_right = ragged_checks.require_sound(
        len(operand),
        len(output),
        sender=senders,
        receiver=sent_from // slices_per_device,
        i=sent_from,
        j=order,
        source=sources,
        size=sizes,
        start=starts,
        expected=recv_sizes.astype(int)[order],
        filled=jnp.pad(ends[:-1], (1, 0)),
    )
    if not operand.size or not output.size:
        return jnp.where(is_right, output, jnp.zeros_like(output))

    rows = jnp.arange(len(output))
    # Of the slices that end after a row, the first to start has it, or none does.
    which = jnp.minimum(jnp.searchsorted(ends, rows, side="right"), len(plan) - 1)
    is_sent = is_right & (starts[which] <= rows) & (rows < ends[which])
    sent = operands.at[senders[which], sources[which] + rows - starts[which]].get(mode="clip")
    return jnp.where(jnp.expand_dims(is_sent, range(1, output.ndim)), sent, output)
