"""Reads and writes the ops that put a value into a sharding group, both Shardy's and GSPMD's."""

import re

from jax.extend.mlir import ir

from pocketpod import hlo
from pocketpod.compat import xla

_GSPMD_SHARDING = "mhlo.sharding"


def is_custom_call(op: ir.Operation, target: str) -> bool:
    return (
        op.name == "stablehlo.custom_call"
        and ir.StringAttr(op.attributes["call_target_name"]).value == target
    )


def gspmd_sharding(attribute: ir.Attribute) -> hlo.Message:
    """Parses an `mhlo.sharding`, which is text or a serialized message, into an OpSharding."""
    stored = ir.StringAttr(attribute).value_bytes
    is_text = re.fullmatch(rb"\{[ -~]*\}", stored)
    return hlo.message("OpSharding").FromString(xla.parse_sharding(stored) if is_text else stored)


def group_of(op: ir.Operation) -> tuple[int, bool] | None:
    """Returns the id of the op's group and whether that is only a hint, or None for other ops."""
    if op.name == "sdy.sharding_group":
        return ir.IntegerAttr(op.attributes["group_id"]).value, False
    if not is_custom_call(op, "Sharding") or _GSPMD_SHARDING not in op.attributes:
        return None
    sharding = gspmd_sharding(op.attributes[_GSPMD_SHARDING])
    if not sharding.is_shard_group:
        return None
    return sharding.shard_group_id, sharding.shard_group_type == sharding.LIKE


def set_group(op: ir.Operation, group: int) -> None:
    if op.name == "sdy.sharding_group":
        op.attributes["group_id"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), group)
    else:
        sharding = gspmd_sharding(op.attributes[_GSPMD_SHARDING])
        sharding.shard_group_id = group
        op.attributes[_GSPMD_SHARDING] = ir.StringAttr.get(sharding.SerializeToString())
