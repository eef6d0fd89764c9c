"""The `jax_plugins` entry point, and the way from there to a running pod.

Every JAX process in the environment imports this module, so it imports the rest only once the
user has asked for pocketpod.
"""

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from pocketpod import config, errors
from pocketpod.report import hints

if TYPE_CHECKING:
    from pocketpod.activation import Activation
    from pocketpod.compat.registry import Client


class _State:
    """The outcome of this process's one attempt to load the plugin."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.has_tried = False
        self.active: Activation | None = None
        self.failure: Exception | None = None


_state = _State()


def initialize() -> None:
    """Registers pocketpod. JAX calls this before a backend's first use."""
    from pocketpod.compat import registry

    # Compile-only devices are on offer whichever platform is selected.
    registry.register_topology_factory(_make_topology)
    if registry.is_selected():
        hints.check_spelling()
        _activate()
        return
    _hint_at_selection()
    if _is_worker() and registry.insists_on_tpu():
        _refuse_chips_in_use()


def configure(
    topology: str | None = None,
    *,
    slices: int | None = None,
    mode: str | None = None,
    hbm: int | str | None = None,
    dry_limit: int | str | None = None,
    dry_reads: str | None = None,
    dry_overwrite: bool | None = None,
    as_host: int | None = None,
    real_time: bool | None = None,
    pose_as_tpu: bool | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Makes pocketpod JAX's platform. Call it before JAX first touches a device.

    A setting that is left out keeps its value from an earlier call, or else from its
    `POCKETPOD_*` variable. A `multiprocessing` worker that has been given JAX_PLATFORMS=cpu keeps
    that platform when it imports the script again.

    Args:
        topology: one slice, such as "v5e:4x4" or "v5p-128". The default is "v5e-8".
        slices: how many such slices the pod has. The default is 1.
        mode: how programs run: "auto", which is the default, "spmd", "fold" or "dry".
        hbm: each device's memory, as bytes or such as "512MiB", or "off" for no limit. The default
            is the chip's.
        dry_limit: the size of the largest array that a dry run computes. The default is "64MiB".
        dry_reads: which uncomputed arrays read as zeros: "small" ones, which is the default, all
            with "zeros", or none with "error".
        dry_overwrite: whether a dry run may overwrite and delete files that were there before it.
        as_host: in a dry run, the one host of the pod that this process is, without the others.
        real_time: whether a dry run makes results ready only when they would be on the pod.
        pose_as_tpu: whether the devices answer to the platform name "tpu", as they do by default.
        report: a folder in which to keep report.json and report.html.

    Raises:
        SettingError: for a value that is not valid, or a report that would overwrite other files.
        RuntimeError: if JAX is already running on other devices.

    Example:
        >>> pocketpod.configure("v5e:4x4", slices=2)
        >>> jax.device_count()
        32
    """
    from pocketpod.compat import registry

    given = {
        "topology": topology,
        "slices": slices,
        "mode": mode,
        "hbm": hbm,
        "dry_limit": dry_limit,
        "dry_reads": dry_reads,
        "dry_overwrite": dry_overwrite,
        "as_host": as_host,
        "real_time": real_time,
        "pose_as_tpu": pose_as_tpu,
        "report": report,
    }
    before = _state.active
    overrides = {
        **(before.overrides if before else {}),
        **{k: v for k, v in given.items() if v is not None},
    }
    wanted = config.load(overrides)
    if wanted.pose_as_tpu and not registry.insists_on_tpu() and _leaves_pod_to_parent():
        return
    is_unchanged = registry.is_selected() and before and wanted == before.settings
    if registry.has_backends() and not is_unchanged:
        raise RuntimeError(
            "pocketpod.configure() came too late: JAX has already set up its devices. Call it "
            "before the first array, jax.devices() or any import that makes one. In a notebook, "
            "restart the kernel, and call it in the first cell that you run."
        )
    active().recorder.check_folder(wanted)
    active().configure(overrides)
    _guard_files(wanted)
    registry.select()


def activate_after_import() -> None:
    """Runs right after the import of JAX, in a process that was started with pocketpod selected."""
    from pocketpod.compat import registry
    from pocketpod.compat.patching import Feature

    # Scripts for a pod often set JAX_PLATFORMS=tpu themselves. Any error is reported later.
    with contextlib.suppress(config.SettingError, ImportError):
        chosen = config.load({})
        if chosen.pose_as_tpu:
            registry.replace_tpu()
        if registry.is_selected():
            _guard_files(chosen)
    if registry.is_selected():
        # The script may yet turn posing on by its variable, so those hooks have to be in place.
        with contextlib.suppress(RuntimeError):
            active().enable(Feature.POSING)


def active() -> "Activation":
    """Returns this process's pocketpod, which it loads if need be, or raises why that failed."""
    _activate()
    if _state.failure is not None:
        raise _state.failure
    assert _state.active is not None
    return _state.active


def record_failure(message: str) -> None:
    """Marks this process's run as failed in its report, if it has loaded pocketpod."""
    if _state.active:
        _state.active.recorder.record_failure(message)


def _activate() -> None:
    """Loads the plugin and hooks JAX, once. JAX would only log an error, so we keep it."""
    from pocketpod.compat import registry

    with _state.lock:
        if _state.has_tried:
            return
        _state.has_tried = True
        registry.register_topology_factory(_make_topology)
        registry.register_client_factory(_make_client)
        try:
            from pocketpod.activation import Activation
            from pocketpod.hosts.control_channel import CONTROL_CHANNEL

            CONTROL_CHANNEL.attach_if_inherited()
            _state.active = Activation()
            _state.active.use(_settings_so_far())
        except (ImportError, AttributeError) as error:
            _state.failure = registry.unsupported_jax(error)
        except RuntimeError as error:
            _state.failure = error


def _hint_at_selection() -> None:
    """Tells a user who has set our variables that JAX is about to use another platform."""
    from pocketpod.compat import registry

    platforms = registry.named_platforms()
    is_deliberate = platforms == ["cpu"] or config.RUN_OPTIONS_VARIABLE in os.environ
    if is_deliberate and (_is_worker() or not config.variable(config.RUN_VARIABLES["fail_on"])):
        return  # That is how a data loader's worker, or a compile ahead of time, stays off the pod.
    hints.check_spelling()
    if platforms:
        hints.give(hints.unused_settings())
    elif hints.unused_settings():
        # The script may only want compile-only devices, so the hint waits until JAX makes clients.
        registry.register_client_factory(_make_client)


def _is_worker() -> bool:
    if "multiprocessing" not in sys.modules:
        return False
    from pocketpod.hosts import ownership

    return ownership.is_worker()


def _check_environment() -> None:
    """Points out the variables that keep a pod from being what they ask for."""
    from pocketpod.compat import registry

    if name := registry.overruling_platform():
        hints.give(
            f"JAX_PLATFORM_NAME={name} overrules JAX_PLATFORMS, so JAX computes on {name} and not "
            "on the pod. Unset it, and do not set jax_platform_name in the script."
        )
    variables = config.RUN_VARIABLES
    if (hosts := config.variable(variables["hosts"])) not in (None, "1"):
        raise config.SettingError(
            f"{variables['hosts']}={hosts!r:.100} asks for processes that only `pocketpod run` can "
            "start. Put that in place of `python`, or unset the variable."
        )
    for name in ("timeout", "fail_host", "restarts"):
        if config.variable(variables[name]):
            hints.give(f"{variables[name]} has no effect here. Only `pocketpod run` reads it.")


def _refuse_chips_in_use() -> None:
    """Gives a worker the error that it gets on a pod, though only its parent has selected one."""
    from pocketpod.compat import registry
    from pocketpod.hosts import ownership

    if owner := ownership.owner():
        registry.make_tpu_fail(errors.ChipsInUseError.by(owner))


def _leaves_pod_to_parent() -> bool:
    """Returns whether this is a worker, and a call of `configure` in it was meant for another."""
    from pocketpod.hosts import ownership

    return ownership.is_importing_script() or (ownership.is_worker() and bool(ownership.owner()))


def _settings_so_far() -> config.Settings:
    """Returns the environment's settings, or the defaults if one is bad. The client raises then."""
    try:
        return config.load({})
    except config.SettingError:
        return config.Settings()


def _guard_files(chosen: config.Settings) -> None:
    from pocketpod import file_guard

    file_guard.apply_settings(chosen)


def _make_client() -> "Client":
    from pocketpod import topology
    from pocketpod.compat import registry

    if not registry.is_selected():
        if not _state.has_tried:  # Otherwise the settings are in use for compile-only devices.
            hints.give(hints.unused_settings())
        raise RuntimeError("pocketpod is not selected. Set JAX_PLATFORMS=pocketpod.")
    activation = active()
    _check_environment()
    recorder, chosen = activation.recorder, activation.settings
    _guard_files(chosen)
    recorder.check_folder(chosen)
    recorder.start()
    options: dict[str, str | int] = {"topology": chosen.topology, "num_slices": chosen.slices}
    pod = topology.describe(chosen.topology, chosen.slices)
    if limit := chosen.limit_on(pod):
        options["hbm_bytes"] = limit
    if chosen.is_dry:
        options["dry_bytes"] = chosen.dry_limit
        notice = f"DRY RUN. Arrays above {chosen.dry_limit:,} bytes are left out."
        if chosen.as_host is not None:
            notice += f" This is host {chosen.as_host} of {pod.hosts:,}, without the others."
        print(f"pocketpod: {notice}", file=sys.stderr)
    return registry.make_client(options)


def _make_topology(name: str = "", **keywords: Any) -> object:
    from pocketpod.compat import topologies

    chosen = active().prepare_topology()
    if not name:  # As on a TPU, no name means the pod that this process is set up for.
        name, keywords = chosen.topology, {"num_slices": chosen.slices, **keywords}
    return topologies.make_topology(name, keywords)
