"""Makes the compiler shard values alike, without naming a sharding."""

from collections.abc import Sequence
from typing import Any


def shard_alike(*trees: Any, dims: str | Sequence[str] | None = None) -> tuple[Any, ...]:
    """Makes the compiler shard corresponding leaves of `trees` alike.

    It works on every backend, eagerly and under any transformation. Derivatives are sharded like
    their values. On explicit mesh axes, the other trees take the first one's sharding.

    Args:
        trees: two or more arrays, or pytrees of one structure.
        dims: for leaves whose shapes differ, names for the dimensions of each tree's leaves, as in
            `einsum`. Dimensions of one name are tied. `_` is tied to nothing, and `...` stands for
            any number of dimensions.

    Returns:
        A tuple of the trees, unchanged in value.

    Raises:
        ValueError: if the trees, the shapes or `dims` do not match. It names the leaf.

    Example:
        params, momentum = pocketpod.shard_alike(params, momentum)
        w, rows, columns = pocketpod.shard_alike(w, rows, columns, dims="i j, i, j")
    """
    from pocketpod.sharding import trees as implementation  # This package must not import JAX.

    return implementation.shard_alike(trees, dims)
