"""Pairs the items of two lists so that the pairs are as alike as they can be."""

import math
from collections.abc import Callable, Sequence, Set
from typing import TypeVar

import numpy as np
from scipy import optimize

T = TypeVar("T")

# Sizes that differ by this factor are 61% alike.
_SIZE_SCALE = math.log(4)


def best(before: Sequence[T], after: Sequence[T], gain: Callable[[T, T], float]) -> dict[T, T]:
    """Returns the pairs with the largest sum of gains. A pair needs a gain above zero."""
    if not (before and after):
        return {}
    gains = np.array([[max(gain(old, new), 0) for new in after] for old in before])
    rows, columns = optimize.linear_sum_assignment(gains, maximize=True)
    return {before[i]: after[j] for i, j in zip(rows, columns, strict=True) if gains[i, j] > 0}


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
