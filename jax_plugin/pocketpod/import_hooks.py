"""Runs a function once another package has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(package: str, function: Callable[[ModuleType], None]) -> None:
    """Calls `function` with the package at the end of its import, or now if that is over."""
    if module := sys.modules.get(package):
        function(module)
    else:
        sys.meta_path.insert(0, _Watcher(package, function))


class _Watcher:
    """Finds a package as the other finders would, and has its loader call a function afterwards."""

    def __init__(self, package: str, function: Callable[[ModuleType], None]) -> None:
        self._package, self._function = package, function
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._package or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            # Libraries also look for a package without importing it, so this stays until now.
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._function(module)

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
