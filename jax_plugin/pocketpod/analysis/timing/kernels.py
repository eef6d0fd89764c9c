"""Prices a call of a Pallas kernel, on one device.

The time follows from the kernel's grid, tables and body. Its `cost_estimate` gives its FLOPs and
bytes, a lower bound on the time unless tables steer it, and the time of what the body cannot tell.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pocketpod import hlo
from pocketpod.analysis.context import AnalysisContext
from pocketpod.analysis.graph import Op
from pocketpod.analysis.timing import products
from pocketpod.analysis.timing.cost import Cost
from pocketpod.analysis.timing.kernel_calls import Calls
from pocketpod.analysis.timing.kernel_steps import Run, Steps
from pocketpod.tpu.kernels.work import FOR_SPARSE_CORES, OPAQUE, Region, Work
from pocketpod.tpu.rates import Rates

_REGISTER = 8 * 128
"""The elements of 32 bits in a vector register."""
_FULL_PRECISION_PASSES = 6
_NEARLY_ALL = 0.99
"""A kernel that runs a smaller share of its FLOPs than this counts as one that skips steps."""

_calls: weakref.WeakKeyDictionary[AnalysisContext, Calls] = weakref.WeakKeyDictionary()


def cost(kernel: Op, context: AnalysisContext, rates: Rates) -> Cost:
    if context not in _calls:
        _calls[context] = Calls(context)
    attributes = kernel.instruction.frontend_attributes.map
    name, stated = f"the kernel {attributes.get('name', '')!r}", _Estimate.of(kernel)
    if (call := _calls[context].of(kernel)) is None:
        reason = attributes.get(OPAQUE, "was saved without a description of its work")
        return _opaque(kernel, stated, rates, name, reason)
    cores = context.pod.chip.cores_per_device
    priced = [(_from_body(call.work, run, cores, rates), run) for run in call.runs]
    found, run = max(priced, key=lambda each: each[0].seconds)
    assumed = [each.format(name) for each in call.assumptions]
    guessed = [each.format(name) for each in run.guesses]
    guessed += (f"{each} in {name}" for each in call.work.omissions)
    flops, share = (stated.flops, _share_that_runs(run)) if stated else (found.flops, 1)
    if found.flops and not guessed and (run.is_steered or share < _NEARLY_ALL):
        flops = min(flops, found.flops)  # Libraries' estimates count the blocks that are skipped.
    if stated and guessed:
        found, assumed, guessed = stated.cost(rates, _pace(call.work, rates)), [], []
    elif stated and not run.is_steered:
        least = stated.cost(rates, _peak_pace(call.work, rates), share)
        found = max(found, least, key=lambda each: each.seconds)
    if run.steps.total(lambda steps, inner: steps.copied["remote"] + inner):
        guessed.append(f"the remote DMAs of {name}, taken to cross one link and to wait for nobody")
    return dataclasses.replace(
        found,
        flops=flops,
        hbm_bytes=(stated and stated.bytes) or found.hbm_bytes,
        unpriced="; ".join((*assumed, *guessed)),
        is_assumption=not guessed,
    )


@dataclasses.dataclass(frozen=True)
class _Pace:
    """The time that a FLOP takes, and what it would take at the chip's peak for its type."""

    seconds: float
    peak_seconds: float


@dataclasses.dataclass(frozen=True)
class _Estimate:
    """A kernel's `CostEstimate`."""

    flops: int
    transcendentals: int
    bytes: int

    @classmethod
    def of(cls, kernel: Op) -> "_Estimate | None":
        names = "flops", "transcendentals", "bytes_accessed"
        fields = [hlo.cost_estimate(kernel.instruction, name) for name in names]
        return cls(*fields) if any(fields) else None

    def cost(self, rates: Rates, pace: _Pace, share: float = 1) -> Cost:
        times = {
            "hbm": self.bytes / rates.achieved_hbm_bandwidth,
            "mxu": self.flops * pace.seconds,
            "vpu": self.transcendentals / rates.transcendentals,
        }
        resource, peak = max(times, key=times.__getitem__), share * self.flops * pace.peak_seconds
        seconds = rates.kernel_start_seconds + share * times[resource]
        return Cost(seconds, resource, "kernels", self.flops, self.bytes, peak)


def _opaque(kernel: Op, stated: _Estimate | None, rates: Rates, name: str, reason: str) -> Cost:
    """Prices a kernel that has no description. Without an estimate, it moves each array once."""
    arrays = sum(value.shape.bytes_on_chip for value in (*kernel.operands, *kernel.results))
    estimate = stated or _Estimate(0, 0, 0)
    estimate = dataclasses.replace(estimate, bytes=estimate.bytes or arrays)
    peak = 1 / rates.bfloat16_flops
    found = estimate.cost(rates, _Pace(peak / rates.kernel_mxu_efficiency, peak))
    is_priced = stated and reason != FOR_SPARSE_CORES
    unpriced = "" if is_priced else f"the arithmetic of {name}, which {reason}"
    return dataclasses.replace(found, unpriced=unpriced)


def _from_body(work: Work, run: Run, cores: int, rates: Rates) -> Cost:
    # The cores of a device split one parallel axis. Each has its own units, and they share HBM.
    sizes = [run.grid[axis] for axis in work.parallel_axes if run.grid[axis]]
    busy = max((size / -(-size // cores) for size in sizes), default=1)
    bandwidth = rates.achieved_hbm_bandwidth / busy

    def seconds(steps: Steps, inner: Any) -> Any:
        computing = cores * _sum(steps, lambda region: _compute_seconds(region, rates)) + inner
        copying = steps.copied["overlapped"] / bandwidth
        sending = steps.copied["remote"] * busy / rates.ici_bandwidth
        is_pipelined = steps.copied["overlapped"].any() or steps is run.steps
        overhead = rates.kernel_step_seconds * is_pipelined
        waiting = steps.copied["blocking"] / bandwidth + steps.waits * rates.hbm_latency_seconds
        return np.maximum(np.maximum(computing, copying), sending) + overhead + waiting

    def total(measure: Callable[[Region], float]) -> float:
        return run.steps.total(lambda steps, inner: _sum(steps, measure) + inner)

    # Nothing hides the copies before the first step and after the last.
    ends = sum(block.bytes for block in work.blocks) * all(run.grid)
    copied = ends + run.steps.total(
        lambda steps, inner: steps.copied["overlapped"] + steps.copied["blocking"] + inner
    )
    times = {
        "hbm": copied * busy / cores / rates.achieved_hbm_bandwidth,
        "mxu": total(lambda region: _mxu_seconds(region, rates)),
        "vpu": total(lambda region: _vpu_seconds(region, rates)),
    }
    return Cost(
        rates.kernel_start_seconds + ends / bandwidth + run.steps.total(seconds) / busy,
        max(times, key=times.__getitem__),
        "kernels",
        round(total(_flops)),
        round(copied),
        total(lambda region: _peak_seconds(region, rates)),
    )


def _sum(steps: Steps, measure: Callable[[Region], float]) -> Any:
    return sum(counts * measure(region) for region, counts in steps.runs)


def _share_that_runs(run: Run) -> float:
    """Returns the share of the FLOPs that remains after skipped steps, which estimates ignore."""

    def flops(steps: Steps, inner: Any) -> Any:
        return _sum(steps, _flops) + inner

    each = run.steps.each(flops)
    return float(each.mean() / each.max()) if each.any() else 1


def _pace(work: Work, rates: Rates) -> _Pace:
    """Returns the pace of the region that has the most FLOPs."""
    region, peak = max(work.body.walk(), key=_flops), _peak_pace(work, rates)
    if not _flops(region):
        return peak
    return _Pace(_compute_seconds(region, rates) / _flops(region), peak.peak_seconds)


def _peak_pace(work: Work, rates: Rates) -> _Pace:
    region = max(work.body.walk(), key=_flops)
    flops = _flops(region)
    seconds = _peak_seconds(region, rates) / flops if flops else 1 / rates.bfloat16_flops
    return _Pace(seconds, seconds)


def _products(region: Region) -> Iterator[products.Product]:
    for batch, rows, depth, columns, lhs, rhs, is_full_precision in region.products:
        passes = _FULL_PRECISION_PASSES if is_full_precision and "f32" in (lhs, rhs) else 1
        yield products.Product(batch, rows, columns, depth, lhs, rhs, passes)


def _flops(region: Region) -> int:
    return sum(each.flops for each in _products(region))


def _peak_seconds(region: Region, rates: Rates) -> float:
    return sum(products.peak_seconds(each, rates) for each in _products(region))


def _compute_seconds(region: Region, rates: Rates) -> float:
    """Returns the time of one run of a region, within which the compiler overlaps the units."""
    shorter, longer = sorted((_mxu_seconds(region, rates), _vpu_seconds(region, rates)))
    return longer + rates.kernel_exposure * shorter


def _mxu_seconds(region: Region, rates: Rates) -> float:
    busy = sum(products.seconds(each, rates) for each in _products(region))
    return busy / rates.kernel_mxu_efficiency


def _vpu_seconds(region: Region, rates: Rates) -> float:
    """Returns the time of the busiest kind of vector work, since each has its own units."""
    ops = {
        "arithmetic": 1,
        "transcendental": rates.vector_flops / rates.transcendentals,
        "shuffle": rates.kernel_shuffle_ops,
        "load": rates.kernel_load_ops,
        "store": rates.kernel_store_ops,
    }
    busiest = max((count * ops[kind] for kind, count in region.vectors.items()), default=0)
    return _REGISTER * busiest / (rates.vector_flops * rates.clock_ratio)
