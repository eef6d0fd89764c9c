"""Finds the libraries that a script imports before it does anything else.

Those can be imported ahead of the script without changing what it does. The search reads the
script and the user's own modules, runs none of them, and ends at the first statement that might
matter to a later import, as a call might.
"""

import ast
import dataclasses
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    names: tuple[str, ...] = ()

    def run(self) -> None:
        __import__(self.module, fromlist=self.names)


@dataclasses.dataclass(frozen=True)
class SetVariable:
    """The script sets an environment variable to a constant, as many do for JAX to read."""

    name: str
    value: str
    overwrites: bool

    def run(self) -> None:
        if self.overwrites or self.name not in os.environ:
            os.environ[self.name] = self.value


Step = Import | SetVariable


class _End(Exception):
    """The search has reached a statement past which nothing can be done ahead."""


def of_program(name: str, *, is_module: bool) -> list[Step]:
    """Returns the first steps of a script, or of a module to run. `sys.path` must be its own."""
    search, steps = _Search(), []
    try:
        for step in search.main_module(name) if is_module else search.source(name, ""):
            steps.append(step)
    except (_End, ImportError, OSError, SyntaxError, ValueError):
        pass  # The script will meet any such error itself.
    return steps


class _Search:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def main_module(self, name: str) -> Iterator[Step]:
        package = name.rpartition(".")[0]
        if package:
            yield from self._import(package, ())
        spec = _find(name)
        if spec and spec.submodule_search_locations is not None:
            yield from self.main_module(f"{name}.__main__")
        elif spec and spec.origin:
            yield from self.source(spec.origin, package)

    def source(self, path: str, package: str) -> Iterator[Step]:
        if not os.path.isfile(path):  # Reading a pipe would leave nothing of it for the script.
            raise _End
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
        for statement in statements:
            yield from self._statement(statement, package)

    def _statement(self, statement: ast.stmt, package: str) -> Iterator[Step]:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield from self._import(alias.name, ())
        elif isinstance(statement, ast.ImportFrom):
            written = "." * statement.level + (statement.module or "")
            names = tuple(alias.name for alias in statement.names)
            yield from self._import(importlib.util.resolve_name(written, package), names)
        elif step := _as_variable(statement):
            yield step
        elif not _only_defines(statement):
            raise _End

    def _import(self, module: str, names: tuple[str, ...]) -> Iterator[Step]:
        if not _is_users(module.partition(".")[0]):
            yield Import(module, names)
            return
        parts = module.split(".")
        parents = [".".join(parts[: i + 1]) for i in range(len(parts))]
        for name in (*parents, *(f"{module}.{each}" for each in names)):
            if name not in self._seen and (spec := _find(name)) and spec.origin:
                self._seen.add(name)
                yield from self.source(spec.origin, spec.parent or "")


def _is_users(top_level: str) -> bool:
    """Returns whether a module is the user's own, which each host imports for itself."""
    if top_level in sys.modules:
        return False
    if (spec := importlib.util.find_spec(top_level)) is None:
        raise _End
    path = next(iter(spec.submodule_search_locations or ()), spec.origin) or ""
    is_installed = path.startswith(_STANDARD_LIBRARY) or any(each in path for each in _INSTALLED)
    return os.path.isabs(path) and not is_installed


def _find(name: str) -> ModuleSpec | None:
    """Finds a module without importing the packages that it is in."""
    package, _, last = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)
    parent = _find(package)
    folders = parent.submodule_search_locations if parent else None
    found = PathFinder.find_spec(last, [*folders]) if folders else None
    if found:
        found.name = name
    return found


def _as_variable(statement: ast.stmt) -> SetVariable | None:
    match statement:
        case ast.Assign(
            [ast.Subscript(environ, ast.Constant(str(name)))], ast.Constant(str(value))
        ) if ast.unparse(environ) == "os.environ":
            return SetVariable(name, value, overwrites=True)
        case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str(value))])) if (
            ast.unparse(function) == "os.environ.setdefault"
        ):
            return SetVariable(name, value, overwrites=False)
    return None


def _only_defines(statement: ast.stmt) -> bool:
    """Returns whether the statement is a docstring, or gives a name to something without a call."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign() | ast.AnnAssign():
            return not any(map(_may_have_effect, ast.walk(statement)))
    return False


def _may_have_effect(node: ast.AST) -> bool:
    is_part = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_part or isinstance(node, ast.Call) or getattr(node, "attr", "") == "environ"
