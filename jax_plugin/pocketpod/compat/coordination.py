"""The coordination service of `jax.distributed`, and CPU clients that connect through it."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax, xla_client

from pocketpod.compat import absent_hosts
from pocketpod.compat.registry import Client

# A CPU client's processes list their devices under these keys, which no argument can change.
_CPU_TOPOLOGY_KEYS = ("cpu:local_topology", "cpu:global_topology")


@dataclasses.dataclass(frozen=True)
class Coordination:
    client: Any
    index: int
    count: int
    address: str

    def put(self, key: str, value: str) -> None:
        self.client.key_value_set(key, value, allow_overwrite=True)

    def await_key(self, key: str, seconds: float) -> None:
        """Returns once the store has `key`, or after `seconds`."""
        try:
            self.client.blocking_key_value_get(key, int(1000 * seconds))
        except _jax.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise

    def folder(self, name: str) -> dict[str, str]:
        return dict(self.client.key_value_dir_get(name))

    def make_private_cpu_client(
        self, devices: int, ip: str, barrier: Callable[[], object]
    ) -> Client:
        """Returns a CPU client that spans all hosts. JAX can still make its own afterwards."""
        client: Client = xla_client.make_cpu_client(
            distributed_client=self.client,
            node_id=self.index,
            num_nodes=self.count,
            collectives=_jax.make_gloo_tcp_collectives(self.client, hostname=ip),
            num_devices=devices,
        )
        barrier()
        if self.index == 0:
            for key in _CPU_TOPOLOGY_KEYS:
                self.client.key_value_delete(key)
        barrier()
        return client


class _PrivateState(distributed.State):
    """A connection to the coordinator that JAX and the script cannot see.

    A pod's hosts find each other through their runtime, which leaves `jax.distributed` untouched.
    """

    def initialize_preemption_sync_manager(self) -> None:
        """Does nothing, since that manager would catch SIGTERM, of which such a host dies."""


_private = _PrivateState()


def _state() -> distributed.State:
    return _private if is_private() else distributed.global_state


def is_private() -> bool:
    """Returns whether this process has joined its job without `jax.distributed`."""
    return _private.num_processes > 1


def current() -> Coordination | None:
    state = _state()
    if state.client is None or absent_hosts.is_posing():
        return None
    address = state.coordinator_address or ""
    return Coordination(state.client, state.process_id, state.num_processes, address)


def initialize(*, privately: bool) -> None:
    """Does the work of the public function, which refuses while JAX is making its backends."""
    (_private if privately else distributed.global_state).initialize()


def make_public() -> None:
    """Hands the private connection to `jax.distributed`, since a host can connect only once."""
    vars(distributed.global_state).update(vars(_private))
    vars(_private).clear()
    distributed.global_state.initialize_preemption_sync_manager()


def shutdown_if_shared() -> None:
    if _state().num_processes > 1:
        _state().shutdown()


def chosen_cpu_devices() -> int | None:
    """Returns the number of CPU devices that the user has set, by JAX's option or XLA's flag."""
    if xla_bridge.num_cpu_devices.value >= 0:
        return int(xla_bridge.num_cpu_devices.value)
    flags = os.environ.get("XLA_FLAGS", "")
    counts = re.findall(r"--xla_force_host_platform_device_count=['\"]?(\d+)", flags)
    return int(counts[-1]) if counts else None
