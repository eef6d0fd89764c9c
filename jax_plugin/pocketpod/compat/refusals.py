"""Adds the user's line and a way out to the errors that JAX's rules for a TPU raise."""

import traceback
from collections.abc import Callable
from typing import Any

from jax._src import core
from jax._src.interpreters import mlir

from pocketpod.compat import lowering, xla
from pocketpod.compat.pallas import lowering as pallas
from pocketpod.compat.sources import line_of
from pocketpod.config import PLATFORM

_DEPEND_ON_THE_PLATFORM = (*lowering.ASK_FOR_THE_PLATFORM, "call_exported", "platform_index")


def explain(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Lowers a module. An error keeps its type and its words, as scripts may match on them."""
    try:
        return original(*args, **kwargs)
    except (NotImplementedError, ValueError) as refusal:
        equations = _equations_in_progress(refusal)
        is_plain = type(refusal) in (NotImplementedError, ValueError)
        is_ours = tuple(kwargs["platforms"]) == (PLATFORM,)
        is_mosaics = any(each.primitive.name in pallas.PRIMITIVES for each in equations)
        if is_mosaics or not (is_plain and is_ours and equations and _differs_on_cpu(equations[0])):
            raise
        words = str(refusal).replace(f"platform {PLATFORM}", "platform tpu")
        words = words.replace(repr(PLATFORM), "'tpu'")
        source = next(filter(None, map(line_of, equations)), xla.user_source())
        raise type(refusal)(
            f"{words}\nThat is how JAX refuses {equations[0].primitive.name} for a TPU"
            f"{source and f', at {source}'}. To run it on the host, put its operands on "
            'jax.devices("cpu")[0], or call it in a jax.pure_callback.'
        ).with_traceback(refusal.__traceback__) from None


def _equations_in_progress(error: Exception) -> list[core.JaxprEqn]:
    """Returns the equations that were being lowered when `error` arose, the innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    loops = (frame for frame in reversed(frames) if frame.f_code.co_name == "jaxpr_subcomp")
    return [frame.f_locals["eqn"] for frame in loops if "eqn" in frame.f_locals]


def _differs_on_cpu(equation: core.JaxprEqn) -> bool:
    primitive, rules = equation.primitive, mlir._platform_specific_lowerings
    if primitive.name in _DEPEND_ON_THE_PLATFORM or equation.params.get("partitioned"):
        return True
    return rules["cpu"].get(primitive) != rules["tpu"].get(primitive)
