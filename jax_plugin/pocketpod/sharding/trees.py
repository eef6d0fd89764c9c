"""Flattens the arguments of shard_alike, checks that they match, and ties their leaves."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from pocketpod.compat import ties
from pocketpod.sharding import resharding
from pocketpod.sharding.dims import Dims, Leaf

ties.define_outside_jit(resharding.eagerly)


def shard_alike(trees: Sequence[Any], dims: str | Sequence[str] | None) -> tuple[Any, ...]:
    if len(trees) < 2:
        raise ValueError(
            f"shard_alike takes two or more arrays or pytrees, and got {len(trees)}. To tie the "
            "items of a list to each other, unpack it with `*`."
        )
    names = Dims(dims, len(trees))
    flattened, structures = zip(*map(jax.tree.flatten_with_path, trees), strict=True)
    for i, structure in enumerate(structures):
        if structure != structures[0]:
            raise ValueError(_difference(trees[0], trees[i], i))

    columns = []
    for pairs in zip(*flattened, strict=True):
        leaves = [_describe(i, *pair) for i, pair in enumerate(pairs)]
        columns.append(([array for _, array in pairs], names.label(leaves)))
    tied = [ties.tie(resharding.on_explicit_axes(*column), column[1]) for column in columns]
    return tuple(structures[0].unflatten(column[i] for column in tied) for i in range(len(trees)))


def _name(tree: int, path: Any) -> str:
    return f"argument {tree}{jax.tree_util.keystr(path)}"


def _describe(tree: int, path: Any, leaf: Any) -> Leaf:
    with contextlib.suppress(TypeError):
        if isinstance(aval := jax.typeof(leaf), jax.core.ShapedArray):
            return Leaf(_name(tree, path), aval.shape)
    hint = " Its `dims` is a keyword." if isinstance(leaf, str) else ""
    raise ValueError(
        f"{_name(tree, path)} is a {type(leaf).__name__}, and shard_alike takes arrays.{hint}"
    )


def _difference(first: Any, other: Any, index: int) -> str:
    ours, theirs = (
        dict(jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is None)[0])
        for tree in (first, other)
    )
    start = "The trees of shard_alike must have one structure, but"
    for has, lacks, (a, b) in ((ours, theirs, (0, index)), (theirs, ours, (index, 0))):
        for path, leaf in has.items():
            if path not in lacks or (lacks[path] is None and leaf is not None):
                return f"{start} {_name(a, path)} is a leaf and {_name(b, path)} is not."
    structures = jax.tree.structure(first), jax.tree.structure(other)
    return f"{start} argument 0 is {structures[0]} and argument {index} is {structures[1]}."
