"""The rules for prints and assertions, and for hints that change no value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.pallas import core as pallas_core

from pocketpod.compat.pallas.interpreter import Rule, Site


def _debug_print(site: Site, *values: Any, **params: Any) -> None:
    interpreter = site.interpreter
    call = functools.partial(site.equation.primitive.impl, **params)
    lax.cond(
        interpreter.step.is_own(), lambda: interpreter.machine.call_back(call, values), lambda: None
    )


def _debug_callback(site: Site, *values: Any, **params: Any) -> None:
    if not site.interpreter.context.poses_as_tpu:  # Mosaic drops a callback.
        _debug_print(site, *values, **params)


def _check(site: Site, *operands: Any, err_tree: Any, debug: bool) -> None:
    if debug and not pallas_core.debug_checks_enabled():
        return
    error = err_tree.unflatten(operands)
    for effect, has_failed in error._pred.items():
        (tree,) = error._metadata.values()
        text = jax.tree.unflatten(tree, error._payload[effect]).fmt_string
        site.interpreter.machine.check(jnp.logical_not(has_failed), f"Its check {text!r} failed")


def _ignore(_site: Site, *_operands: Any, **_params: Any) -> None:
    """The primitive only affects a TPU's timing or its profile."""


RULES: dict[str, Rule] = {
    "debug_print": _debug_print,
    "debug_callback": _debug_callback,
    "check": _check,
    "add_dependency": _ignore,
    "delay": _ignore,
    "request_p_state": _ignore,
    "trace_value": _ignore,
}
