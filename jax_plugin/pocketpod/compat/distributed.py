"""Makes `jax.distributed` work as on a pod, where it needs no arguments."""

import inspect
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax._src import clusters, distributed

from pocketpod import topology
from pocketpod.compat import absent_hosts, coordination, forks, registry
from pocketpod.compat.context import HookContext
from pocketpod.config import Settings

# The launcher says who is late, and its --timeout is what bounds the wait.
_LAUNCHED_TIMEOUT_SECONDS = 7 * 24 * 3600


class ProcessInfo(NamedTuple):
    """A process's index, the number of processes in its job, and their coordinator's address."""

    coordinator: str
    processes: int
    process_id: int


class Membership(Protocol):
    @property
    def assigned_process(self) -> ProcessInfo | None: ...
    @property
    def ip(self) -> str: ...
    def cpu_devices(self, settings: Settings) -> int: ...
    def note_initializing(self) -> None: ...
    def install_excepthook(self) -> None: ...
    def leave(self) -> bool: ...


def initialize(
    context: HookContext, original: Callable[..., None], *args: object, **kwargs: object
) -> None:
    if not registry.is_selected():
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    given, process = call.arguments, context.membership.assigned_process
    if (settings := context.read_settings()).as_host is not None:
        hosts = topology.describe(settings.topology, settings.slices).hosts
        return _initialize_alone(original, given["self"], settings.as_host, hosts)
    given.update(_as_launched(given, process) if process else _as_found(given))
    if coordination.is_private():  # The script has had its devices, and has cleared them since.
        return coordination.make_public()
    context.membership.note_initializing()
    original(*call.args, **call.kwargs)
    if given["self"].num_processes > 1:
        context.membership.install_excepthook()
    return None


def shutdown(context: HookContext, original: Callable[[Any], None], self: Any) -> None:
    if coordination.is_private() and self is distributed.global_state:
        return  # The script has started nothing that it could shut down.
    if not registry.is_selected() or context.membership.leave():
        original(self)


def init_backend(context: HookContext, original: Callable[[str], object], platform: str) -> object:
    if distributed.global_state.num_processes > 1:
        forks.check()  # Any backend would wait for the coordinator, on its parent's connection.
    if registry.is_selected():
        context.prepare_backend()
    with absent_hosts.hidden_from_backends():
        return original(platform)


def make_cpu_client(
    context: HookContext, original: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    if registry.is_selected() and kwargs.get("num_devices", 0) is None:
        kwargs["num_devices"] = context.membership.cpu_devices(context.settings)
    return original(*args, **kwargs)


def make_gloo(
    context: HookContext, original: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    if registry.is_selected() and len(args) < 2 and not kwargs.get("interface"):
        kwargs.setdefault("hostname", context.membership.ip)
    return original(*args, **kwargs)


def _initialize_alone(original: Callable[..., None], state: Any, index: int, count: int) -> None:
    """Starts a coordinator for this process alone. The script's arguments are meant for the pod."""
    if state.client is not None:
        raise RuntimeError("distributed.initialize should only be called once.")
    original(state, **_at(f"127.0.0.1:{_free_port()}", 1, 0))
    absent_hosts.pose_in_job(state, index, count)


def _as_launched(given: dict[str, Any], process: ProcessInfo) -> dict[str, Any]:
    """Returns the arguments of `initialize` for a process that `pocketpod run` has started.

    An address or an id that the script gives is meant for the pod's network, and is ignored.
    """
    if given.get("num_processes") not in (None, process.processes):
        raise ValueError(
            f"jax.distributed.initialize() was given num_processes={given['num_processes']}, but "
            f"pocketpod runs it with --hosts {process.processes}. Call it without arguments, as "
            "on a TPU pod, or make the two agree."
        )
    return _at(*process) | {"initialization_timeout": _LAUNCHED_TIMEOUT_SECONDS}


def _as_found(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `initialize` for a process that runs alone, or in a cluster.

    The cluster may be that of MPI, Slurm or Kubernetes.
    """
    processes, method = given.get("num_processes"), given.get("cluster_detection_method")
    if method not in (None, "deactivate"):
        return {}
    cluster = None if method else _cluster()
    if (processes or (cluster.get_process_count() if cluster else 1)) > 1:
        return {"cluster_detection_method": cluster.name if cluster else "deactivate"}
    if not (processes or cluster or method) and int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise RuntimeError(
            "This JAX cannot find its peers under this Open MPI by itself. Install mpi4py, and "
            "call jax.distributed.initialize(cluster_detection_method='mpi4py')."
        )
    if processes and given.get("coordinator_address"):
        return {
            "cluster_detection_method": "deactivate",
            "process_id": given.get("process_id") or 0,
        }
    # An address without a number of processes is meant for the pod's network, not this machine's.
    return _at(f"127.0.0.1:{_free_port()}", 1, given.get("process_id") or 0)


def _at(coordinator: str, count: int, index: int) -> dict[str, Any]:
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _cluster() -> Any:
    """Detects a cluster as JAX does, but asks no cloud about TPUs, and no lone Kubernetes pod."""
    skipped = (clusters.GceTpuCluster, clusters.GkeTpuCluster)
    is_indexed_job = "JOB_COMPLETION_INDEX" in os.environ
    for cluster in clusters.ClusterEnv._cluster_types:
        if cluster.opt_in_only_method or issubclass(cluster, skipped):
            continue
        if (cluster is not clusters.K8sCluster or is_indexed_job) and cluster.is_env_present():
            return cluster
    return None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
