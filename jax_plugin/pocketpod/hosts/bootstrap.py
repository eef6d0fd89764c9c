"""Exchanges the hosts' addresses and settings at start-up, through `jax.distributed`'s store."""

import collections
import dataclasses
import ipaddress
import itertools
import json
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from pocketpod import config
from pocketpod.compat.coordination import Coordination
from pocketpod.hosts import sharing

_MAX_POLL_SECONDS = 1.0


class StoreAllGather:
    """An all-gather of JSON values. Each call publishes a value and returns every host's."""

    def __init__(self, store: Coordination, on_wait: Callable[[list[int], float], None]) -> None:
        self._store = store
        self._on_wait = on_wait
        self._rounds = itertools.count()

    def __call__(self, own: object = None) -> list[Any]:
        folder, hosts = f"pocketpod/{next(self._rounds)}", range(self._store.count)
        self._store.put(f"{folder}/{self._store.index}", json.dumps(own))
        start = time.monotonic()
        while True:
            given = self._store.folder(folder)
            missing = [host for host in hosts if f"{folder}/{host}" not in given]
            if not missing:
                return [json.loads(given[f"{folder}/{host}"]) for host in hosts]
            self._on_wait(missing, time.monotonic() - start)
            self._store.await_key(f"{folder}/{missing[-1]}", _MAX_POLL_SECONDS)


@dataclasses.dataclass(frozen=True)
class HostInfo:
    """What a host publishes about itself at start-up."""

    pod: str
    mode: str
    software: str
    cpu_devices: int
    ip: str
    """The host's IP address on its route to the coordinator."""
    coordinator_ip: str
    secret: str
    """The source of the host's secret. It is never the secret, as others can read the store."""
    distributed: str = "called"
    """Whether the host's script has "called" `jax.distributed.initialize`, or has "not called"."""


def check_agreement(infos: Sequence[HostInfo]) -> None:
    for field, what, advice in (
        ("software", "versions", "Install the same on each."),
        ("pod", "topology", "Give each the same POCKETPOD_TOPOLOGY and POCKETPOD_SLICES."),
        ("mode", "mode", "Give each the same POCKETPOD_MODE and POCKETPOD_DRY_LIMIT."),
        ("secret", "secret", "Set POCKETPOD_TRANSFER_SECRET for all of them, or for none."),
        ("distributed", "call of jax.distributed.initialize()", "Call it on all, or on none."),
    ):
        check_same([getattr(info, field) for info in infos], what, advice)


def check_same(values: Sequence[str], what: str, advice: str) -> None:
    """Raises a SettingError that lists each host's value, unless all are equal."""
    groups = collections.defaultdict(list)
    for host, value in enumerate(values):
        groups[value].append(host)
    if len(groups) > 1:
        claims = "; ".join(f"{v} on {sharing.format_hosts(groups[v])}" for v in groups)
        raise config.SettingError(f"The hosts disagree on the {what}: {claims}. {advice}")


def route_to(coordinator: str) -> tuple[str, str]:
    """Returns this machine's IP address and the coordinator's, without sending a packet.

    The machine's own name is of no use: it often resolves to loopback, or to another network.
    """
    host, port = coordinator.rsplit(":", 1)
    found = socket.getaddrinfo(host.split("//")[-1].strip("/[]"), port, type=socket.SOCK_DGRAM)
    cause = None
    for family, kind, _, _, address in sorted(found, key=lambda each: each[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            cause = error
    raise RuntimeError(f"There is no route to the coordinator at {coordinator}: {cause}")


def ip_of(host: int, infos: Sequence[HostInfo]) -> str:
    """Returns an IP address at which the other hosts can reach `host`.

    A host that has only loopback is on the coordinator's machine, so it takes the coordinator's.
    """
    own = infos[host].ip
    if not ipaddress.ip_address(own).is_loopback:
        return own
    external = (e.coordinator_ip for e in infos if not ipaddress.ip_address(e.ip).is_loopback)
    return next(external, own)
