"""What the walks over a kernel's jaxpr share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util


def inner(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """Yields the jaxprs among the equation's parameters."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, core.Jaxpr):
                yield each
            elif isinstance(each, core.ClosedJaxpr):
                yield each.jaxpr


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields the equations at all depths. A jaxpr that occurs again is left out."""
    seen, pending = {jaxpr}, [jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            new = [each for each in inner(equation) if each not in seen]
            seen.update(new)
            pending += new


def finder(matches: Callable[[core.JaxprEqn], bool]) -> Callable[[core.JaxprEqn], bool]:
    """Returns a function that says whether an equation, or any within it, matches."""
    known: dict[core.Jaxpr, bool] = {}

    def is_within(jaxpr: core.Jaxpr) -> bool:
        if jaxpr not in known:
            known[jaxpr] = any(map(finds, jaxpr.eqns))
        return known[jaxpr]

    def finds(equation: core.JaxprEqn) -> bool:
        return matches(equation) or any(map(is_within, inner(equation)))

    return finds


def last_uses(jaxpr: core.Jaxpr) -> dict[core.Var, int]:
    """Maps each variable that is used to the index of its last equation. Results come after all."""
    uses = enumerate([*(each.invars for each in jaxpr.eqns), jaxpr.outvars])
    return {var: i for i, atoms in uses for var in atoms if not isinstance(var, core.Literal)}


def bind(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the equation to other operands, and returns its results."""
    primitive = equation.primitive
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return [*results] if primitive.multiple_results else [results]
