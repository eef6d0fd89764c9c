"""Activates pocketpod as soon as JAX is imported. `pocketpod.pth` calls this at start-up.

JAX loads its plugins at a backend's first use, which is too late for a script that opens with
`jax.distributed.initialize()`, `jax.default_backend()` or `get_topology_desc(...)`.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from pocketpod import plugin


class _JaxWatcher:
    """Finds `jax` as the other finders would, and has its loader activate pocketpod afterwards."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "jax" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_activate(module: ModuleType) -> None:
            execute(module)
            # Not before, since libraries also look for JAX without importing it.
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                plugin.activate_after_import()

        spec.loader.exec_module = execute_and_activate  # type: ignore[method-assign]
        return spec


def activate_with_jax() -> None:
    # A virtual environment's .pth files are run twice.
    if not any(isinstance(finder, _JaxWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _JaxWatcher())
