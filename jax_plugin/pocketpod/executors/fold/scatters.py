"""Merges the devices' scatters that add, such as an embedding's gradient, into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from pocketpod.compiler import ops
from pocketpod.compiler.ops import Value
from pocketpod.compiler.replica_classes import Indices
from pocketpod.executors.fold import reductions
from pocketpod.executors.fold.graph import Node
from pocketpod.executors.fold.per_device import PerDeviceValue

KIND = "scatter"


def can_sum(node: Node, devices: Indices) -> bool:
    """Returns whether the scatter adds, to an array that each row of `devices` shares."""
    held = node.operands[0].classes.class_of[devices]
    return node.adds and bool(np.all(held == held[:, :1]))


def summed(node: Node, operands: Sequence[PerDeviceValue], devices: Indices) -> Value:
    """Returns the sum over each row of `devices`, by adding all of its updates to one array."""
    array, starts, updates = operands
    element = reductions.accumulator(node.results[0].element)
    total = ops.scale(ops.convert(array.at(devices[:, 0]), element), devices.shape[1])
    old: Any = stablehlo.ScatterDimensionNumbers(node.op.attributes["scatter_dimension_numbers"])

    def shifted(axes: Sequence[int], by: int) -> list[int]:
        return [axis + by for axis in axes]

    dimension_numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=shifted(old.update_window_dims, 2),
        inserted_window_dims=shifted(old.inserted_window_dims, 1),
        input_batching_dims=[0, *shifted(old.input_batching_dims, 1)],
        scatter_indices_batching_dims=[0, *shifted(old.scatter_indices_batching_dims, 2)],
        scattered_dims_to_operand_dims=shifted(old.scattered_dims_to_operand_dims, 1),
        index_vector_dim=old.index_vector_dim + 2,
    )
    (scattered,) = ops.with_regions(
        KIND,
        [total.type],
        [total, starts.at(devices), ops.convert(updates.at(devices), element)],
        [ops.tensor([], element)] * 2,
        [lambda a, b: [ops.elementwise("add", a, b)]],
        scatter_dimension_numbers=dimension_numbers,
    )
    return scattered
