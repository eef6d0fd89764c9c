"""Answers to the name "tpu" where scripts ask, since they take any other platform for a GPU.

The client's own name, which picks the lowering rules, stays "pocketpod".
"""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import mesh, stages, xla_bridge
from jax._src.lib import _jax

from pocketpod.compat import registry
from pocketpod.compat.hooks import Hook, wrap
from pocketpod.config import PLATFORM


def hooks(is_posing: Callable[[], bool]) -> list[Hook]:
    real_platform: Any = vars(_jax.Device)["platform"]

    def shown(platform: str) -> str:
        return "tpu" if platform == PLATFORM and is_posing() else platform

    def stands_in_for_tpu() -> bool:
        return registry.is_selected() and is_posing()

    def default_backend(original: Callable[[], str]) -> str:
        return shown(original())

    def canonicalize_platform(original: Callable[[str], str], platform: str) -> str:
        return PLATFORM if platform == "tpu" and stands_in_for_tpu() else original(platform)

    def make_pjrt_tpu_topology(original: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        make = xla_bridge._topology_factories[PLATFORM] if stands_in_for_tpu() else original
        return make(*args, **kwargs)

    def lower(original: Callable[..., object], self: stages.Traced, **kwargs: Any) -> object:
        # Under an abstract mesh JAX lowers for the platform that the mesh's device showed.
        context = self._params.get("ctx_mesh")
        device = context.abstract_device if isinstance(context, mesh.AbstractMesh) else None
        if device and device.platform == "tpu" and stands_in_for_tpu():
            kwargs["lowering_platforms"] = kwargs.get("lowering_platforms") or (PLATFORM,)
        return original(self, **kwargs)

    device_platform = property(lambda device: shown(real_platform.__get__(device)))
    return [
        lambda: setattr(_jax.Device, "platform", device_platform),
        # Only the public name: JAX's own callers pick lowering platforms with the private one.
        wrap(jax, "default_backend", default_backend),
        wrap(xla_bridge, "canonicalize_platform", canonicalize_platform),
        wrap(xla_bridge, "make_pjrt_tpu_topology", make_pjrt_tpu_topology),
        wrap(stages.Traced, "lower", lower),
    ]
