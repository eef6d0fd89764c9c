"""Marks on ops. They are frontend attributes, which alone stay on through XLA's partitioner."""

from jax.extend.mlir import ir

_FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"


def put(op: ir.Operation, mark: str) -> None:
    """Marks a new op, which has no other frontend attributes."""
    op.attributes[_FRONTEND_ATTRIBUTES] = ir.DictAttr.get({mark: ir.StringAttr.get("true")})


def has(op: ir.Operation, mark: str) -> bool:
    attributes = op.attributes
    if _FRONTEND_ATTRIBUTES not in attributes:
        return False
    return mark in ir.DictAttr(attributes[_FRONTEND_ATTRIBUTES])
