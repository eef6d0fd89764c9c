"""Formats a pytree's structure as text that is the same in every process."""

from collections.abc import Mapping, Set
from typing import Any

import jax


def paths(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def containers(tree: Any, structure: Any) -> str:
    """Returns the tree's container types as text, such as "dict(*, list(*, *))"."""
    node = structure.node_data()
    if node is None:
        return "*"
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    inner = ", ".join(map(containers, (child for _, child in pairs), structure.children()))
    # Where a node does not name its children, only its static data tells which is which.
    is_nameless = any(isinstance(path[0], jax.tree_util.FlattenedIndexKey) for path, _ in pairs)
    return f"{node[0].__name__}{_format_static(node[1]) if is_nameless else ''}({inner})"


def _format_static(static: Any) -> str:
    """Formats a node's static data, without objects such as functions that differ by process."""
    if static is None or isinstance(static, str | bytes | int):
        return f"<{static!r}>"
    if isinstance(static, Mapping):
        static = list(static.items())
    if not isinstance(static, tuple | list | Set):
        return "<?>"
    items = [*map(_format_static, static)]
    return f"<{''.join(sorted(items) if isinstance(static, set | frozenset) else items)}>"
