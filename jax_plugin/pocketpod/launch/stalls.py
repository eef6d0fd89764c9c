"""Works out, from what each host is waiting for, who is holding up the job."""

import dataclasses
from collections.abc import Sequence

from pocketpod.hosts.control_channel import Stage
from pocketpod.hosts.sharing import format_hosts

_STAGE_NAMES = {
    Stage.INITIALIZE: "the start of jax.distributed",
    Stage.DEVICES: "its first use of a device",
}
# A busy host reports only a few times a second, so a shorter idle time proves nothing.
_MIN_IDLE_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Wait:
    hosts: frozenset[int]
    what: str
    since: float


@dataclasses.dataclass
class HostState:
    """What the launcher knows about one host."""

    stage: Stage = Stage.STARTED
    stage_since: float = 0
    wait: Wait | None = None
    blocking: Wait | None = None
    """The hosts that are waiting inside a program for a callback on this host."""
    program: Wait | None = None
    """The program that this host runs with others. Its `since` is when the host last did work."""
    relying: Wait | None = None
    """The host that is working for this one. That counts as a wait only if it is stopped."""
    last_compiling: float = 0
    """When it last reported that it compiles for others. Their waits count only from then on."""
    stopped_since: float | None = None
    """When the process was stopped, as by SIGSTOP. Its last report is then out of date."""
    is_finished: bool = False


@dataclasses.dataclass(frozen=True)
class Stall:
    missing: frozenset[int]
    text: str


def find_early_exit(hosts: Sequence[HostState]) -> str | None:
    """Returns a message if a host exited during start-up. Hosts notice later exits themselves."""
    for waiter, wait in _start_up_waits(hosts).items():
        for host in sorted(wait.hosts):
            if hosts[host].is_finished:
                return (
                    f"Host {host} has exited, and host {waiter} is waiting for it in {wait.what}."
                )
    return None


def find(hosts: Sequence[HostState], now: float, seconds: float) -> Stall | None:
    """Follows the waits that have lasted `seconds` to the hosts that cause them, if any."""
    own = {i: wait for i, host in enumerate(hosts) if (wait := _wait_of(host, hosts, now))}
    own = {i: _after_compiles(wait, hosts) for i, wait in own.items()}
    waits = own | _waits_for_blockers(hosts) | _start_up_waits(hosts)
    overdue = {waiter: wait for waiter, wait in waits.items() if now - wait.since >= seconds}
    if not overdue:
        return None
    awaited: set[int] = set()
    frontier = set(overdue)
    while frontier:
        frontier = {h for waiter in frontier & waits.keys() for h in waits[waiter].hosts} - awaited
        awaited |= frontier
    missing = awaited - waits.keys()
    longest = now - min(wait.since for wait in overdue.values())
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        text = f"{format_hosts(missing)} {verb} missing after {longest:.0f} s."
    else:
        text = f"{format_hosts(awaited)} have waited for each other for {longest:.0f} s."
    groups: dict[tuple[frozenset[int], str], list[int]] = {}
    for waiter in sorted(overdue.keys() | (awaited & waits.keys())):
        groups.setdefault((waits[waiter].hosts, waits[waiter].what), []).append(waiter)
    for (wanted, what), waiters in groups.items():
        verb = "waits" if len(waiters) == 1 else "wait"
        text += f"\n  {format_hosts(waiters)} {verb} for {format_hosts(wanted)} in {what}"
    return Stall(frozenset(missing or awaited), text)


def _wait_of(host: HostState, hosts: Sequence[HostState], now: float) -> Wait | None:
    if host.stopped_since is not None:
        return None
    if (program := host.program or host.relying) is None:
        return host.wait
    # A host whose peer is stopped is waiting for it, however busy its own other threads are.
    if stopped := {i: t for i in program.hosts if (t := hosts[i].stopped_since) is not None}:
        return Wait(frozenset(stopped), program.what, min(stopped.values()))
    return host.program if now - program.since > _MIN_IDLE_SECONDS else None


def _after_compiles(wait: Wait, hosts: Sequence[HostState]) -> Wait:
    since = max(wait.since, *(hosts[i].last_compiling for i in wait.hosts))
    return dataclasses.replace(wait, since=since)


def _waits_for_blockers(hosts: Sequence[HostState]) -> dict[int, Wait]:
    waits = {i: host.blocking for i, host in enumerate(hosts) if host.blocking}
    return {
        waiter: Wait(frozenset(i for i in waits if waiter in waits[i].hosts), wait.what, wait.since)
        for wait in waits.values()
        for waiter in wait.hosts - waits.keys()
    }


def _start_up_waits(hosts: Sequence[HostState]) -> dict[int, Wait]:
    behind = {
        stage: frozenset(i for i, other in enumerate(hosts) if other.stage < stage)
        for stage in _STAGE_NAMES
    }
    return {
        index: Wait(behind[host.stage], _STAGE_NAMES[host.stage], host.stage_since)
        for index, host in enumerate(hosts)
        if behind.get(host.stage) and not host.is_finished
    }
