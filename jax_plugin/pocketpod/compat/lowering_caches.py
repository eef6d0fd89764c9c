"""Keeps JAX from lowering a function with sharding groups only once.

JAX lowers a jit, a scan or a remat that it meets twice only once, group ids included. So an entry
that has a group is taken out of its cache again. It is the last one there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

GROUPS_SO_FAR = "pocketpod.sharding_groups"
"""The key under which a module's cache of lowerings counts the groups that `shard_alike` made."""


def _lower_anew(
    cache_name: str, original: Callable[..., object], ctx: Any, *args: Any, **kwargs: Any
) -> object:
    module = getattr(ctx, "module_context", ctx)
    before = module.cached_primitive_lowerings.get(GROUPS_SO_FAR)
    lowered = original(ctx, *args, **kwargs)
    if module.cached_primitive_lowerings.get(GROUPS_SO_FAR) != before:
        cache = getattr(module, cache_name)
        # A call that JAX does not cache leaves some other entry last. Losing that is harmless.
        if (key := next(reversed(cache))) != GROUPS_SO_FAR:
            del cache[key]
    return lowered


lower_primitive = functools.partial(_lower_anew, "lowering_cache")
lower_function = functools.partial(_lower_anew, "cached_primitive_lowerings")


def jit_rule(entry: Any) -> object:
    return dataclasses.replace(entry, rule=functools.partial(lower_function, entry.rule))
