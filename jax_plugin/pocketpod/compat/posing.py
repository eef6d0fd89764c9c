"""Answers to the name "tpu" where scripts ask, since they take any other platform for a GPU.

The client's own name, which picks the lowering rules, stays "pocketpod".
"""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax._src import stages, xla_bridge
from jax._src.lib import _jax

from pocketpod.compat import registry
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.config import PLATFORM


def hooks(is_posing: Callable[[], bool]) -> list[Hook]:
    real_platform: Any = vars(_jax.Device)["platform"]
    exporting = contextvars.ContextVar("exporting", default=False)

    def shown(platform: str) -> str:
        return "tpu" if platform == PLATFORM and is_posing() else platform

    def stands_in_for_tpu() -> bool:
        return registry.is_selected() and is_posing()

    def default_backend(original: Callable[[], str]) -> str:
        return shown(original())

    def canonicalize_platform(original: Callable[[str], str], platform: str) -> str:
        ours = platform == "tpu" and stands_in_for_tpu() and not exporting.get()
        return PLATFORM if ours else original(platform)

    def make_pjrt_tpu_topology(original: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        make = xla_bridge._topology_factories[PLATFORM] if stands_in_for_tpu() else original
        return make(*args, **kwargs)

    def lower(original: Callable[..., object], self: stages.Traced, **kwargs: Any) -> object:
        # To lower for "tpu" is to lower for us, but an export for "tpu" must run on a real one.
        outer = exporting.set(getattr(kwargs.get("_private_parameters"), "for_export", False))
        try:
            return original(self, **kwargs)
        finally:
            exporting.reset(outer)

    def update(original: Callable[[str, Any], None], name: str, val: Any) -> None:
        if name == "jax_platforms" and val and stands_in_for_tpu():
            val = registry.in_place_of_tpu(val)
        original(name, val)

    device_platform = property(lambda device: shown(real_platform.__get__(device)))
    return [
        lambda: setattr(_jax.Device, "platform", device_platform),
        # Only the public name: JAX's own callers pick lowering platforms with the private one.
        wrap(jax, "default_backend", default_backend),
        wrap(xla_bridge, "canonicalize_platform", canonicalize_platform),
        wrap(xla_bridge, "make_pjrt_tpu_topology", make_pjrt_tpu_topology),
        wrap(jax.config, "update", update),
        wrap(stages.Traced, "lower", lower),
    ]
