"""JAX's registry of platforms. Importing this module changes nothing in it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from jax._src import xla_bridge
from jax._src.lib import _jax, _profiler, xla_client

from pocketpod.config import PLATFORM

Client: TypeAlias = _jax.Client

_OLDEST_JAX = (0, 10, 2)
_SUPPORTED_JAX = "jax>=0.10.2,<0.13"


def _platforms() -> list[str]:
    return (jax.config.jax_platforms or "").split(",")  # type: ignore[attr-defined]


def _names_platforms() -> bool:
    """Returns whether jax_platforms is set. If not, JAX makes it "tpu,cpu" on a TPU's host."""
    return jax.config.jax_platforms is not None  # type: ignore[attr-defined]


def is_selected() -> bool:
    return PLATFORM in _platforms()


def select() -> None:
    """Makes pocketpod the default platform."""
    if _platforms()[0] != PLATFORM:
        jax.config.update("jax_platforms", PLATFORM)
    jax.config.update("jax_platform_name", "")  # This older setting would overrule jax_platforms.


def overruling_platform() -> str | None:
    """Returns the platform that jax_platform_name makes the default in place of ours, if any."""
    name: str = jax.config.read("jax_platform_name")
    return None if name in ("", PLATFORM, "tpu") else name


def named_platforms() -> list[str]:
    """Returns the platforms that the user has chosen. Without any, JAX tries every factory."""
    return [name for name in _platforms() if name]


def in_place_of_tpu(platforms: str) -> str:
    return ",".join(PLATFORM if name == "tpu" else name for name in platforms.split(","))


def replace_tpu() -> None:
    """Puts pocketpod where jax_platforms has "tpu"."""
    if "tpu" in _platforms():
        jax.config.update("jax_platforms", in_place_of_tpu(",".join(_platforms())))


def insists_on_tpu() -> bool:
    """Returns whether JAX would fail on a TPU's host if it could not have the chips."""
    return not _names_platforms() or not {"tpu", PLATFORM}.isdisjoint(_platforms())


def make_tpu_fail(error: Exception) -> None:
    """Makes JAX look for a TPU as it does on a TPU's host, and get `error` from it."""

    def fail() -> Client:
        raise error

    xla_bridge.register_backend_factory("tpu", fail, priority=300)
    if not _names_platforms():
        jax.config.update("jax_platforms", "tpu,cpu")


def has_backends() -> bool:
    """Returns whether JAX has made its clients. It takes no lock, so a factory may call it."""
    return bool(xla_bridge._backends)


def is_ours(client: Client) -> bool:
    """Returns whether this is a pocketpod client. In users' tests it may be any mock."""
    return getattr(client, "platform", None) == PLATFORM


def is_attached(client: Client) -> bool:
    return not isinstance(client, _jax.CompileOnlyPyClient)


def check_version() -> None:
    if jax.__version_info__ < _OLDEST_JAX:
        raise ImportError("it is too old")


def unsupported_jax(cause: Exception) -> Exception:
    """Returns the error to show when loading pocketpod has raised `cause`."""
    if isinstance(cause, ImportError) and not (cause.name or "jax").startswith("jax"):
        return RuntimeError(f"pocketpod cannot be loaded: {cause}. Install it again.")
    return RuntimeError(
        f"pocketpod does not fit JAX {jax.__version__}: {cause}. "
        f"Upgrade pocketpod, or install a JAX that it supports: pip install '{_SUPPORTED_JAX}'"
    )


def register_topology_factory(factory: Callable[..., Any]) -> None:
    xla_bridge._topology_factories[PLATFORM] = factory


def register_client_factory(factory: Callable[[], Client]) -> None:
    # Without JAX_PLATFORMS, JAX tries every factory. Ours then refuses, which is no error. The
    # C API stays unregistered, so custom calls and partitioners go to XLA:CPU, which runs them.
    xla_bridge._backend_factories[PLATFORM] = xla_bridge.BackendRegistration(
        factory, priority=-500, fail_quietly=True
    )


def load_library(path: str) -> None:
    api = xla_client.load_pjrt_plugin_dynamically(PLATFORM, path)
    _profiler.register_plugin_profiler(api)
    xla_client.initialize_pjrt_plugin(PLATFORM)


def make_client(options: Mapping[str, str | int]) -> Client:
    """Makes the pod's client. JAX holds the lock of its registry during the call."""
    client: Client = xla_client.make_c_api_client(
        PLATFORM,
        dict(options),
        transfer_server_factory=xla_bridge._make_transfer_server_factory(),
        force_dcn_cross_host_transfers=xla_bridge.FORCE_DCN_CROSS_HOST_TRANSFERS.value,
        sort_devices_by_process_index=xla_bridge.SORT_DEVICES_BY_PROCESS_INDEX.value,
    )
    if "cpu" not in _platforms():
        # Host callbacks and DLPack need a cpu backend beside ours. Adding it to jax_platforms
        # instead would change a setting behind the user's back.
        cpu = xla_bridge._init_backend("cpu")
        xla_bridge._backends.update({PLATFORM: client, "cpu": cpu})
    return client
