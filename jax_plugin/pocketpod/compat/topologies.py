"""Compile-only topologies, and JAX's meshes on them and on attached devices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.lib import _jax
from jax.experimental.layout import Format

from pocketpod import _native
from pocketpod.compat.context import HookContext
from pocketpod.compat.patching import Feature
from pocketpod.compat.registry import Client, is_attached, is_ours
from pocketpod.config import PLATFORM
from pocketpod.errors import error


def make_topology(name: str, keywords: Mapping[str, object]) -> object:
    if not isinstance(name, str):
        raise TypeError(f"A topology's name is a string such as 'v5e:4x4', not {name!r}.")
    options = {key: _as_option(value) for key, value in keywords.items() if value is not None}
    encodable = name.encode(errors="replace").decode()
    return _jax.get_default_c_api_topology(PLATFORM, encodable, options)


def _as_option(value: object) -> Any:
    """Converts a value to one of the types that PJRT carries. The plugin checks the rest."""
    if isinstance(value, str):
        return value
    numbers = np.asarray(value, dtype=object)
    if numbers.ndim <= 1 and all(isinstance(n, int | np.integer | np.bool_) for n in numbers.flat):
        if isinstance(value, bool):
            return value
        return np.asarray(np.clip(numbers, -(2**63), 2**63 - 1), dtype=np.int64).tolist()
    # No keyword takes this, so the plugin will refuse it with the advice that fits the key.
    return repr(value)


def make_compile_only_devices(
    context: HookContext, original: Callable[..., object], *args: object
) -> object:
    context.enable(Feature.COMPILE_ONLY)
    return _native.call_as_single_process(lambda: original(*args))


def refuse_call(original: Callable[[Any], object], executable: Any) -> object:
    if _is_compile_only(getattr(executable._unloaded_executable, "backend", None)):
        raise _refusal("This function was compiled for")
    return original(executable)


def refuse_device_put(original: Callable[..., object], *args: object, **kwargs: Any) -> object:
    refuse_array_on(*kwargs["devices"])
    return original(*args, **kwargs)


def refuse_assembly(
    original: Callable[..., object],
    shape: object,
    sharding: object,
    *args: object,
    **kwargs: object,
) -> object:
    refuse_array_on(sharding)
    return original(shape, sharding, *args, **kwargs)


def refuse_array_on(*places: Any) -> None:
    """Raises if a device, a sharding or a format is compile-only. Anything else passes."""
    for place in places:
        sharding: Any = place.sharding if isinstance(place, Format) else place
        device = sharding
        if isinstance(sharding, jax.sharding.Sharding):
            is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
            device = None if is_abstract else sharding._device_assignment[0]
        if _is_compile_only(getattr(device, "client", None)):
            raise _refusal("An array cannot be put on")


def _is_compile_only(client: Client | None) -> bool:
    return client is not None and is_ours(client) and not is_attached(client)


def _refusal(opening: str) -> Exception:
    return error(
        "FAILED_PRECONDITION",
        f"{opening} compile-only devices, which run nothing and hold no arrays. get_topology_desc "
        "makes them to describe a pod for jax.jit(f).lower(...).compile(), with a "
        "jax.ShapeDtypeStruct in place of each array. To run, select that pod with `pocketpod run "
        "--topology` or pocketpod.configure, and use jax.devices().",
    )


def in_pod_order(original: Callable[[Client], list[Any]], *args: Client) -> list[Any]:
    """Lists the devices host by host, as a pod does."""
    (client,) = args
    if not (is_ours(client) and is_attached(client)):
        return original(client)
    if client.local_device_count() == client.device_count():
        return [*client.local_devices()]  # They are in the plugin's order, and sorting is slow.
    return sorted(original(client), key=lambda device: device.host_index)


class _DeviceOnPodHost:
    """A device as it would be on the pod, where each host is a process."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.process_index = device.host_index

    def __getattr__(self, name: str) -> Any:
        return getattr(self.device, name)


def group_by_pod_hosts(
    original: Callable[..., Any],
    mesh_shape: Sequence[int],
    dcn_mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Lets `process_is_granule` find the pod's hosts, although a process may stand in for several.

    A script that took its shape from `jax.process_count()` already fits, and is left alone.
    """
    devices = jax.devices() if devices is None else devices
    if (
        not kwargs.get("process_is_granule")
        or not all(is_ours(device.client) for device in devices)
        or len({device.process_index for device in devices}) == math.prod(dcn_mesh_shape)
    ):
        return original(mesh_shape, dcn_mesh_shape, devices, **kwargs)
    mesh = original(mesh_shape, dcn_mesh_shape, [_DeviceOnPodHost(d) for d in devices], **kwargs)
    return np.vectorize(lambda each: each.device, otypes=[object])(mesh)


def explain_refusal(original: Callable[[Any], object], jax_devices: Sequence[Any]) -> object:
    try:
        return original(jax_devices)
    except AssertionError as refusal:
        if is_ours(jax_devices[0].client):
            refusal.add_note(_advice(jax_devices))
        raise


def _advice(devices: Sequence[Any]) -> str:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return (
            f"These {len(devices)} devices do not fill a box of the slice, so a TPU pod refuses "
            "this mesh too. Pick devices whose coords do, or set their order yourself with "
            "jax.sharding.Mesh(numpy.array(devices).reshape(shape), axis_names)."
        )
    return (
        f"These devices span {slices} slices, which no single torus joins, so a TPU pod refuses "
        "this mesh too. Call jax.experimental.mesh_utils.create_hybrid_device_mesh, for example "
        f"with mesh_shape=(1, {len(devices) // slices}) and dcn_mesh_shape=({slices}, 1)."
    )
