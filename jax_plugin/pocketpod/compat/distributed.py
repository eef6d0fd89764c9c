"""Makes `jax.distributed.initialize()` work without arguments, as it does on a pod."""

import inspect
import socket
from collections.abc import Callable

from jax._src import distributed

from pocketpod.compat import registry
from pocketpod.compat.hooks import Hook, wrap


def hooks() -> list[Hook]:
    return [wrap(distributed.State, "initialize", _initialize)]


def _initialize(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not registry.is_selected():
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    processes = given.get("num_processes")
    if processes not in (None, 1):
        raise NotImplementedError(
            f"jax.distributed.initialize() was given num_processes={processes}, but pocketpod "
            "runs a whole pod in one process. Call it without arguments, as on a TPU pod."
        )
    # An address without a number of processes is meant for the pod's network, not this machine's.
    if processes is None or given.get("coordinator_address") is None:
        address = f"127.0.0.1:{_free_port()}"
        given.update(coordinator_address=address, coordinator_bind_address=address)
    # Detection would ask a cloud's metadata server.
    given.update(num_processes=1, cluster_detection_method="deactivate")
    given["process_id"] = given.get("process_id") or 0
    return original(*call.args, **call.kwargs)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
