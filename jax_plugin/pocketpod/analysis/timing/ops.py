"""Prices the fused steps of XLA's own ops, on one device. docs/op-times.md has the method."""

from collections.abc import Container

from pocketpod.analysis.graph import Value
from pocketpod.analysis.timing import products, traffic
from pocketpod.analysis.timing.cost import Cost
from pocketpod.analysis.timing.products import Product
from pocketpod.analysis.timing.workload import Workload
from pocketpod.tpu.rates import Rates


def cost(fusion: Workload, rates: Rates, prefetched: Container[Value] = ()) -> Cost:
    """Returns the price of one fusion, whose units all work at once but not in perfect step.

    The `prefetched` inputs are in VMEM by the time that it starts.
    """
    product, expansion = fusion.product, fusion.expansion
    peak = (fusion.flops - fusion.product_flops) / rates.bfloat16_flops
    if product:
        peak_flops = products.peak_flops(product.lhs, product.rhs, rates)
        peak += fusion.product_flops * product.passes / peak_flops
    size = sum(fusion.moved.values())
    if fusion.is_scalar:
        return Cost(rates.scalar_seconds, "vpu", "memory-bound", fusion.flops, size, peak)

    in_hbm = _hbm_bytes(fusion, rates, prefetched)
    times = {
        "mxu": _matrix_seconds(fusion, rates),
        "vpu": _vector_seconds(fusion, rates),
        "hbm": in_hbm / rates.achieved_hbm_bandwidth,
    }
    resource = max(times, key=times.__getitem__)
    seconds = sum(times.values()) if fusion.is_ragged else _overlapped([*times.values()], rates)
    seconds += rates.fusion_seconds * (1 + (expansion.rounds if expansion else 0))
    seconds += rates.hbm_latency_seconds if in_hbm else 0
    is_product = fusion.is_product or (expansion and expansion.products)
    category = "products" if is_product else "memory-bound"
    return Cost(seconds, resource, category, fusion.flops, size, peak, fusion.guess)


def _overlapped(times: list[float], rates: Rates) -> float:
    """Units stall each other most when they are equally busy, and hardly at all otherwise."""
    longest, *others = sorted(times, reverse=True)
    stalls = sum(each * each / longest for each in others if each)
    return longest + rates.stall_share * stalls


def _matrix_seconds(fusion: Workload, rates: Rates) -> float:
    if fusion.product is None:
        parts = fusion.expansion.products if fusion.expansion else ()
        return sum(_either_way(each, rates) for each in parts) / rates.mxu_efficiency
    if fusion.is_ragged:
        share = rates.ragged_sum_efficiency if fusion.sums_groups else rates.ragged_dot_efficiency
        return products.seconds(fusion.product, rates) / share
    return _either_way(fusion.product, rates) / rates.mxu_efficiency


def _either_way(product: Product, rates: Rates) -> float:
    """The compiler chooses which operand the matrix units hold."""
    return min(products.seconds(product, rates), products.seconds(product.transposed(), rates))


def _vector_seconds(fusion: Workload, rates: Rates) -> float:
    done = fusion.vector
    ops = done.ops / rates.vector_efficiency + done.sort_steps * rates.sort_step_ops
    ops += done.lane_reductions * rates.lane_reduction_ops
    seconds = max(ops / rates.vector_flops, done.transcendentals / rates.transcendentals)
    return seconds / rates.clock_ratio + fusion.indices * rates.index_seconds


def _hbm_bytes(fusion: Workload, rates: Rates, prefetched: Container[Value]) -> float:
    """Returns the size of a plain copy's traffic that would keep HBM busy for as long."""
    size: float = 0
    for value, part in fusion.moved.items():
        if value in prefetched or (
            value in fusion.temporaries and traffic.stays_in_vmem(value, rates)
        ):
            continue
        if value not in fusion.table:
            size += part
        elif value.shape.bytes_on_chip < traffic.resident_bytes(rates):
            size += min(part, value.shape.bytes_on_chip)
        else:
            size += part / rates.indexed_efficiency
    if fusion.product and not fusion.is_ragged:
        in_tiles = traffic.read_again(fusion.product, *fusion.operand_bytes, rates)
        size += max(in_tiles, fusion.revisited_bytes)
    return size + fusion.relayout_bytes if size else 0
