"""Rounds the operands of dots and convolutions as `pocketpod.tpu.precision` says a TPU does.

Each op stays one op with the same result, so it is partitioned as before and its partial sums are
added once. The rounding is a reduce_precision, since XLA may drop a pair of conversions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as ops

from pocketpod.compat import emulation, miscompiles
from pocketpod.compiler import intermediates, stablehlo
from pocketpod.compiler.device_paths import DevicePaths
from pocketpod.compiler.groups.copies import CopyGroups
from pocketpod.compiler.intermediates import Value, marked
from pocketpod.compiler.program import Program
from pocketpod.tpu import precision
from pocketpod.tpu.precision import Arithmetic, Rounding

_DOT, _DOT_GENERAL, _CONVOLUTION = "stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution"
CONTRACTIONS = frozenset((_DOT, _DOT_GENERAL, _CONVOLUTION))
_EXPONENT_BITS = 8

_Plan = list[tuple[ir.Operation, Arithmetic]]


def round_like_tpu(program: Program) -> Program:
    if not program.poses_as_tpu or CONTRACTIONS.isdisjoint(program.op_names):
        return program
    if not _plan(program.module):
        return program
    module = program.copy_module()
    uses_shardy = program.options.partitions > 1 and "sdy.mesh" in program.op_names
    _round(module, _plan(module), CopyGroups(module) if uses_shardy else None)
    return program.with_module(module)


def _plan(module: ir.Module) -> _Plan:
    """Returns the ops that XLA:CPU would compute otherwise than a TPU, or not at all."""
    in_kernels, paths, planned = _functions_of_kernels(module), DevicePaths(module), []
    for function in (view.operation for view in module.body.operations):
        for op in stablehlo.find(function, CONTRACTIONS):
            arithmetic = _arithmetic(op, is_in_kernel=function in in_kernels)
            if "algorithm" not in op.attributes and not paths.to(op):
                arithmetic = Arithmetic()  # The host's CPU keeps all digits.
            if arithmetic.lhs or arithmetic.rhs or _needs_other_types(op):
                planned.append((op, arithmetic))
    return planned


def _needs_other_types(op: Any) -> bool:
    """XLA:CPU fails on most algorithms, and on some operands that it has to convert itself."""
    lhs, rhs, result = (value.type.element_type for value in (*op.operands, op.result))
    is_widened_from_packed = lhs != result and getattr(lhs, "width", 8) < 8
    if miscompiles.FAILS_ON_WIDENING_DOTS and (str(lhs), str(result)) == ("bf16", "f32"):
        return True
    return lhs != rhs or is_widened_from_packed or "algorithm" in op.attributes


def _functions_of_kernels(module: ir.Module) -> set[ir.Operation]:
    symbols, found = ir.SymbolTable(module.operation), set()
    pending = [
        op.operation for op in module.body.operations if emulation.ATTRIBUTE in op.attributes
    ]
    while pending:
        if (function := pending.pop()) not in found:
            found.add(function)
            calls = stablehlo.find(function, ["func.call"])
            pending += filter(None, (stablehlo.callee_of(call, symbols) for call in calls))
    return found


def _types(op: Any) -> tuple[str, str]:
    return str(op.operands[0].type.element_type), str(op.operands[1].type.element_type)


def _arithmetic(op: ir.Operation, *, is_in_kernel: bool) -> Arithmetic:
    if "algorithm" in op.attributes:
        algorithm = ops.DotAlgorithm(op.attributes["algorithm"])
        term_types = str(algorithm.lhs_precision_type), str(algorithm.rhs_precision_type)
        return precision.of_algorithm(_types(op), term_types, algorithm.num_primitive_operations)
    view: Any = op.opview
    listed = [ops.PrecisionAttr(each).value for each in view.precision_config or ()]
    lhs, rhs = listed or ["DEFAULT"] * 2
    if is_in_kernel:  # Mosaic has a matmul for any two matrices, even of one row or one column.
        has_vector = view.operands[1].type.rank == 1
    else:
        has_vector = op.name != _CONVOLUTION and _has_vector_operand(op)
    return precision.at_precision(_types(op), (lhs, rhs), has_vector_operand=has_vector)


def _has_vector_operand(dot: Any) -> bool:
    """Returns whether an operand has one row or one column for each element of the batch."""
    batches: Sequence[Sequence[int]] = [(), ()]
    if dot.name == _DOT_GENERAL:
        numbers = ops.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
        batches = [numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions]
    return any(
        math.prod(n for i, n in enumerate(operand.type.shape) if i not in (*batch, *summed)) == 1
        for operand, batch, summed in zip(dot.operands, batches, _summed_axes(dot), strict=True)
    )


def _summed_axes(op: Any) -> tuple[list[int], list[int]]:
    if op.name == _DOT:
        return [op.operands[0].type.rank - 1], [0]
    if op.name == _CONVOLUTION:
        axes = ops.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        return [axes.input_feature_dimension], [axes.kernel_input_feature_dimension]
    numbers = ops.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    return numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions


def _round(module: ir.Module, plan: _Plan, groups: CopyGroups | None) -> None:
    # Ops share a copy that is sharded like its original, so that XLA reshards it only once.
    shared: dict[object, Value] = {}
    for op, arithmetic in plan:
        with module.context, ir.InsertionPoint(op), op.location:
            element = _working_type(op)
            for side, rounding in enumerate((arithmetic.lhs, arithmetic.rhs)):
                operand = op.operands[side]
                pairing = _pairing(op, side) if arithmetic.takes_three_passes else None
                key = op.block, operand, element, rounding, pairing
                if (copy := shared.get(key)) is None:
                    copy = _rounded(intermediates.convert(operand, element), rounding, pairing)
                    if groups and not pairing and copy != operand and groups.can_group(operand, op):
                        groups.group(operand, copy)
                        shared[key] = copy
                op.operands[side] = copy
            if arithmetic.takes_three_passes and op.name == _DOT_GENERAL:
                _sum_over_last_axes(op)
            if "algorithm" in op.attributes:
                del op.attributes["algorithm"]


def _working_type(op: Any) -> Any:
    """Returns one type for both operands. XLA:CPU fails on some pairs that a TPU takes."""
    types = _types(op)
    if all(map(precision.is_integer, types)) or any("complex" in each for each in types):
        return op.result.type.element_type
    return ir.F64Type.get() if "f64" in types else ir.F32Type.get()


class _Pairing(NamedTuple):
    """Where an operand of three passes holds the two factors that it has for each element.

    One op then sums both `(high + low) * high'` and `high * low'`, where the right operand's terms
    have a prime. The factors alternate along a summed `axis`, which keeps a convolution's feature
    groups together. Without one they lie along a new last axis, which serves an outer product too.
    """

    is_lhs: bool
    axis: int | None


def _pairing(op: ir.Operation, side: int) -> _Pairing:
    return _Pairing(side == 0, None if op.name == _DOT_GENERAL else _summed_axes(op)[side][0])


def _rounded(operand: Value, rounding: Rounding | None, pairing: _Pairing | None) -> Value:
    if rounding is None:
        return operand
    terms = _Terms(operand, rounding)
    if pairing is None:
        return terms.high() if rounding.terms == 1 else terms.total()
    # Only the first product sees an infinity. In the second, it would meet a low term that is zero
    # or has the other sign, and make the sum NaN.
    pair = (terms.total(), terms.finite_high()) if pairing.is_lhs else (terms.high(), terms.low())
    dims = operand.type.shape
    if pairing.axis is None:
        return _stack(pair, len(dims))
    dims[pairing.axis] *= 2
    return intermediates.reshape(_stack(pair, pairing.axis + 1), dims)


class _Terms:
    """Splits an operand into a high and a low term. A complex one is split in both of its parts."""

    def __init__(self, operand: Value, rounding: Rounding) -> None:
        self._bits = rounding.mantissa_bits
        is_complex = isinstance(operand.type.element_type, ir.ComplexType)
        self._parts = [marked(f(operand)) for f in (ops.real, ops.imag) if is_complex] or [operand]

    def high(self) -> Value:
        return self._map(self._round)

    def finite_high(self) -> Value:
        return self._map(lambda part: _zero_unless_finite(self._round(part)))

    def low(self) -> Value:
        return self._map(self._low)

    def total(self) -> Value:
        return self._map(lambda part: marked(ops.add(self._round(part), self._low(part))))

    def _round(self, part: Value) -> Value:
        return marked(ops.reduce_precision(part, _EXPONENT_BITS, self._bits))

    def _low(self, part: Value) -> Value:
        return _zero_unless_finite(self._round(marked(ops.subtract(part, self._round(part)))))

    def _map(self, function: Callable[[Value], Value]) -> Value:
        real, *imaginary = map(function, self._parts)
        return marked(ops.complex(real, *imaginary)) if imaginary else real


def _zero_unless_finite(value: Value) -> Value:
    zero = intermediates.scalar(0.0, value.type.element_type)
    zeros = intermediates.broadcast(zero, value.type.shape)
    return marked(ops.select(marked(ops.is_finite(value)), value, zeros))


def _sum_over_last_axes(dot: Any) -> None:
    numbers = ops.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
    dot.attributes["dot_dimension_numbers"] = ops.DotDimensionNumbers.get(
        numbers.lhs_batching_dimensions,
        numbers.rhs_batching_dimensions,
        [*numbers.lhs_contracting_dimensions, dot.operands[0].type.rank - 1],
        [*numbers.rhs_contracting_dimensions, dot.operands[1].type.rank - 1],
    )


def _stack(pair: Sequence[Value], axis: int) -> Value:
    dims = pair[0].type.shape
    rows = [intermediates.reshape(each, [*dims[:axis], 1, *dims[axis:]]) for each in pair]
    return marked(ops.concatenate(rows, axis))
