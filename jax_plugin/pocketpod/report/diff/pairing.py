"""Pairs the items of two lists so that the pairs are as alike as they can be."""

import math
from collections.abc import Callable, Sequence, Set
from typing import TypeVar

import numpy as np
import numpy.typing as npt

T = TypeVar("T")

# Sizes that differ by this factor are 61% alike.
_SIZE_SCALE = math.log(4)


def best(before: Sequence[T], after: Sequence[T], gain: Callable[[T, T], float]) -> dict[T, T]:
    """Returns the pairs with the largest sum of gains. A pair needs a gain above zero."""
    if not (before and after):
        return {}
    gains = np.array([[max(gain(old, new), 0) for new in after] for old in before], float)
    if len(before) <= len(after):
        cells = [(i, j) for j, i in _assign(gains).items()]
    else:
        cells = [*_assign(gains.T).items()]
    return {before[i]: after[j] for i, j in sorted(cells) if gains[i, j] > 0}


def _assign(gains: npt.NDArray[np.float64]) -> dict[int, int]:
    """Gives each row a column by the Hungarian method, and returns the rows by their columns.

    There must be no more rows than columns. SciPy has this too, but newer JAX does not install it.
    """
    rows, columns = gains.shape
    row_prices, column_prices = gains.max(axis=1), np.zeros(columns)
    owners: dict[int, int] = {}
    for first in range(rows):
        # Dijkstra's search finds the cheapest chain of exchanges that ends at a free column.
        distances, previous = np.full(columns, np.inf), np.full(columns, -1)
        is_open, row, column = np.ones(columns, bool), first, -1
        tree = [first]
        while True:
            slack = row_prices[row] + column_prices - gains[row]
            is_nearer = is_open & (slack < distances)
            distances[is_nearer], previous[is_nearer] = slack[is_nearer], column
            column = int(np.where(is_open, distances, np.inf).argmin())
            step = distances[column]
            row_prices[tree] -= step
            column_prices[~is_open] += step
            distances[is_open] -= step
            if column not in owners:
                break
            is_open[column], row = False, owners[column]
            tree.append(row)
        while column >= 0:
            source = int(previous[column])
            owners[column], column = owners.get(source, first), source
    return owners


def rest(before: Sequence[T], after: Sequence[T], pairs: dict[T, T]) -> tuple[list[T], list[T]]:
    """Returns the items of each side that are in no pair."""
    taken = set(pairs.values())
    return [old for old in before if old not in pairs], [new for new in after if new not in taken]


def overlap(a: Set[object], b: Set[object]) -> float:
    """Returns the Jaccard index of two sets, which is 0 for two empty ones."""
    shared = len(a & b)
    return shared and shared / (len(a) + len(b) - shared)


def closeness(a: float, b: float) -> float:
    """Returns 1 for equal sizes, and falls to 0 as their ratio grows."""
    if not (a and b):
        return float(a == b)
    return math.exp(-(((math.log(a) - math.log(b)) / _SIZE_SCALE) ** 2) / 2)
