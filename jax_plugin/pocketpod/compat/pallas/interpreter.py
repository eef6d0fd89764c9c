"""Evaluates a kernel's jaxpr, with the machine's views in place of its references.

Only equations that need a rule are taken apart. All others are bound as they are. A random key is
held as its data, since the machine stores plain arrays.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, source_info_util
from jax._src.interpreters import mlir
from jax._src.state.types import AbstractRef

from pocketpod.compat.pallas import references
from pocketpod.compat.sources import line_of
from pocketpod.tpu.kernels import jaxprs
from pocketpod.tpu.kernels.kernel import Step, Unsupported
from pocketpod.tpu.kernels.mxu import MatrixUnits
from pocketpod.tpu.kernels.views import Buffer, Index, View

Rule = Callable[..., Any]
"""A rule takes a `Site`, the operands and the parameters. It returns a result, a list or None."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What all of a kernel's equations share."""

    rules: Mapping[str, Rule]
    poses_as_tpu: bool
    axes: Mapping[Hashable, int]
    """The sizes of the axes of the shard_map around the call."""
    addressed_axes: Mapping[Hashable, int]
    """The sizes of the shard_map's axes along which the kernel sends to other devices."""
    grid_names: Sequence[Hashable]
    vmapped_axes: Sequence[int]
    """The axes of the grid that `jax.vmap` has added, which the kernel does not count."""
    barrier: Buffer


class Interpreter:
    def __init__(self, context: Context, step: Step) -> None:
        self.context, self.step, self.machine = context, step, step.machine
        self.matrix_units = MatrixUnits(step.machine)
        self._inner_grid: Sequence[tuple[Index, Index]] = ()
        self._needs_rule = jaxprs.finder(
            lambda equation: _is_special(equation, context.rules) or _has_references(equation)
        )

    def grid_axis(self, axis: int) -> tuple[Index, Index]:
        """Returns the current index along an axis of the user's grid, and the size of that."""
        step = self.step
        if not step.grid:  # The kernel is on a mesh of cores.
            return step.core, step.cores
        kept = [i for i in range(len(step.grid)) if i not in self.context.vmapped_axes]
        return step.indices[kept[axis]], step.grid[kept[axis]]

    def program_axis(self, axis: int) -> tuple[Index, Index]:
        """Returns `grid_axis` as `program_id` sees it, for which an inner pipeline comes first."""
        inner = self._inner_grid
        return inner[axis] if axis < len(inner) else self.grid_axis(axis)

    def within_pipeline(self, grid: Sequence[tuple[Index, Index]]) -> "Interpreter":
        inner = copy.copy(self)
        inner._inner_grid = grid
        return inner

    def evaluate(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        """Evaluates a jaxpr, closed or not. `arguments` may begin with values for its constants."""
        plain = getattr(jaxpr, "jaxpr", jaxpr)
        variables = *plain.constvars, *plain.invars
        constants = jaxpr.consts if len(arguments) < len(variables) else ()
        values = dict(zip(variables, (*constants, *arguments), strict=True))
        used, outer_line = jaxprs.last_uses(plain), self.machine.line

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in plain.eqns:
            site = Site(self, equation, is_used=any(var in used for var in equation.outvars))
            operands = [*map(read, equation.invars)]
            if self._needs_rule(equation):
                self.machine.line = line_of(equation) or outer_line
                results = self._apply(site, operands)
            else:
                results = site.bind(*operands)
            values.update(zip(equation.outvars, results, strict=True))
        self.machine.line = outer_line
        return [_as_array(read(atom), atom.aval) for atom in plain.outvars]

    def _apply(self, site: "Site", operands: Sequence[Any]) -> list[Any]:
        equation = site.equation
        rule = self.context.rules.get(equation.primitive.name)
        if rule is None:
            return site.bind_on_copies(*operands)
        with source_info_util.user_context(equation.source_info.traceback):
            results = rule(site, *operands, **equation.params)
        return [] if results is None else results if isinstance(results, list) else [results]


@dataclasses.dataclass(frozen=True)
class Site:
    """An equation that is being evaluated."""

    interpreter: Interpreter
    equation: core.JaxprEqn
    is_used: bool
    """Whether any of its results is used."""

    def bind(self, *operands: Any) -> list[Any]:
        """Leaves the equation to JAX's own lowering."""
        equation, primitive = self.equation, self.equation.primitive
        tables = mlir._lowerings, mlir._platform_specific_lowerings["cpu"]
        if not (_has_references(equation) or any(primitive in table for table in tables)):
            raise Unsupported(f"uses the primitive {primitive.name}.")
        typed = map(wrap_key, operands, (atom.aval for atom in equation.invars))
        return [*map(_unwrap_key, jaxprs.bind(equation, [*typed]))]

    def bind_on_copies(self, *operands: Any) -> list[Any]:
        """Leaves the equation to JAX's rules for references, on copies of all that it refers to."""
        machine = self.interpreter.machine
        views = {i: each for i, each in enumerate(operands) if isinstance(each, View)}
        copies = {i: jax.new_ref(machine.load(view, is_masked=True)) for i, view in views.items()}
        results = self.bind(*(copies.get(i, each) for i, each in enumerate(operands)))
        for i, view in views.items():
            machine.store(view, copies[i][...], is_masked=True)
        return results


def wrap_key(value: Any, aval: Any) -> Any:
    """Returns the key with this data if `aval` is a key's type, and otherwise `value`."""
    is_key = isinstance(aval, core.ShapedArray) and _is_key(aval)
    return jax.random.wrap_key_data(value, impl=aval.dtype._impl) if is_key else value


def _unwrap_key(value: Any) -> Any:
    return jax.random.key_data(value) if isinstance(value, jax.Array) and _is_key(value) else value


def _is_key(typed: Any) -> bool:
    return bool(jax.dtypes.issubdtype(typed.dtype, jax.dtypes.prng_key))


def _as_array(value: Any, aval: Any) -> Any:
    """Gives a result its strong type, so that all branches and steps of a loop agree on it."""
    is_array = isinstance(aval, core.ShapedArray)
    return jnp.asarray(value, references.stored_type(aval).dtype) if is_array else value


def _is_special(equation: core.JaxprEqn, rules: Mapping[str, Rule]) -> bool:
    # A loop must end at a fault. Other control flow needs its rule only if something in it does.
    name = equation.primitive.name
    return name == "while" or (name in rules and next(jaxprs.inner(equation), None) is None)


def _has_references(equation: core.JaxprEqn) -> bool:
    atoms = *equation.invars, *equation.outvars
    is_scope = equation.primitive.name == "run_scoped"
    return is_scope or any(isinstance(atom.aval, AbstractRef) for atom in atoms)
