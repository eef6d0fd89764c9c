"""Activates pocketpod as soon as JAX is imported. `pocketpod.pth` calls this at start-up.

JAX loads its plugins at a backend's first use, which is too late for a script that opens with
`jax.distributed.initialize()`, `jax.default_backend()` or `get_topology_desc(...)`.

Under `pocketpod run` this is also called for JAX_PLATFORMS=tpu, which a launch script may export.
"""

import functools

from pocketpod import import_hooks, plugin


@functools.cache  # A virtual environment's .pth files are run twice.
def activate_with_jax() -> None:
    import_hooks.after_import("jax", lambda _: plugin.activate_after_import())
