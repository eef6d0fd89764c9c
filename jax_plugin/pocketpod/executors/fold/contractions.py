"""Computes the psum of a dot, a convolution or a scatter as one op that sums over devices too.

This is how a weight's gradient is summed without ever holding one for each device.
"""

import math
from collections.abc import Sequence

from pocketpod.executors.fold import convolutions, dots, reductions, scatters
from pocketpod.executors.fold.graph import Node
from pocketpod.executors.fold.per_device import PerDeviceValue

_SUMMED = {
    **dict.fromkeys(dots.KINDS, dots.summed),
    convolutions.KIND: convolutions.summed,
    scatters.KIND: scatters.summed,
}
KINDS = frozenset(_SUMMED)


def can_sum(node: Node, terms: reductions.ReductionTerms, batch_limit: int) -> bool:
    """Returns whether `summed` applies, and would need no oversized copy of an operand."""
    result, devices = node.results[0], terms.devices
    if not reductions.can_regroup(result.element) or "algorithm" in node.op.attributes:
        return False
    if node.kind == scatters.KIND:
        applies, copies = scatters.can_sum(node, devices), [len(devices), *[devices.size] * 2]
    elif node.kind == convolutions.KIND:
        applies, copies = convolutions.can_sum(node, devices), [devices.size] * 2
    else:
        applies, copies = True, dots.copies(node, devices)
    limit = max(batch_limit, result.elements, *(var.elements for var in node.operands))
    sizes = (math.prod(var.dims) * n for var, n in zip(node.operands, copies, strict=True))
    return applies and max(sizes) <= limit


def summed(node: Node, operands: Sequence[PerDeviceValue], psum: Node) -> PerDeviceValue:
    assert isinstance(psum.exchange, reductions.AllReduce)
    terms = reductions.terms(psum.exchange.groups, node.results[0].classes)
    return terms.finish(_SUMMED[node.kind](node, operands, terms.devices), psum.results[0].element)
