"""Works out, from what each host is waiting for, who is holding up the job."""

import dataclasses
from collections.abc import Sequence

from pocketpod.hosts.control_channel import Stage
from pocketpod.hosts.sharing import named

_STAGES = {
    Stage.INITIALIZE: "the start of jax.distributed",
    Stage.DEVICES: "its first use of a device",
}
# A host that works says so only a few times a second.
_LEAST_IDLE_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Wait:
    hosts: frozenset[int]
    what: str
    since: float


@dataclasses.dataclass
class Progress:
    """One host's."""

    stage: Stage = Stage.STARTED
    stage_since: float = 0
    wait: Wait | None = None
    hold: Wait | None = None
    """That of the hosts which wait for this one inside a program."""
    program: Wait | None = None
    """The program that the host is running with others, since the time that it last did work."""
    stopped_since: float | None = None
    """When the host's process was stopped, as by SIGSTOP. What it said last is out of date."""
    is_finished: bool = False


@dataclasses.dataclass(frozen=True)
class Stall:
    missing: frozenset[int]
    text: str


def desertion(hosts: Sequence[Progress]) -> str | None:
    """Whether one has ended while others wait for it to start up. Later on, they notice that."""
    for waiter, wait in _start_up_waits(hosts).items():
        for host in sorted(wait.hosts):
            if hosts[host].is_finished:
                return (
                    f"Host {host} has exited, and host {waiter} is waiting for it in {wait.what}."
                )
    return None


def find(hosts: Sequence[Progress], now: float, seconds: float) -> Stall | None:
    """What is behind the waits that have lasted `seconds`."""
    own = {i: wait for i, host in enumerate(hosts) if (wait := _wait_of(host, hosts, now))}
    waits = own | _held_up(hosts) | _start_up_waits(hosts)
    long = {waiter: wait for waiter, wait in waits.items() if now - wait.since >= seconds}
    if not long:
        return None
    awaited: set[int] = set()
    following = set(long)
    while following:
        following = {
            h for waiter in following & waits.keys() for h in waits[waiter].hosts
        } - awaited
        awaited |= following
    missing = awaited - waits.keys()
    longest = now - min(wait.since for wait in long.values())
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        text = f"{named(missing)} {verb} missing after {longest:.0f} s."
    else:
        text = f"{named(awaited)} have waited for each other for {longest:.0f} s."
    alike: dict[tuple[frozenset[int], str], list[int]] = {}
    for waiter in sorted(long.keys() | (awaited & waits.keys())):
        alike.setdefault((waits[waiter].hosts, waits[waiter].what), []).append(waiter)
    for (wanted, what), waiters in alike.items():
        verb = "waits" if len(waiters) == 1 else "wait"
        text += f"\n  {named(waiters)} {verb} for {named(wanted)} in {what}"
    return Stall(frozenset(missing or awaited), text)


def _wait_of(host: Progress, hosts: Sequence[Progress], now: float) -> Wait | None:
    if host.stopped_since is not None:
        return None
    if (program := host.program) is None:
        return host.wait
    # It waits for a host that is stopped, however busy its own other threads are.
    if stopped := {i: t for i in program.hosts if (t := hosts[i].stopped_since) is not None}:
        return Wait(frozenset(stopped), program.what, min(stopped.values()))
    return program if now - program.since > _LEAST_IDLE_SECONDS else None


def _held_up(hosts: Sequence[Progress]) -> dict[int, Wait]:
    holds = {i: host.hold for i, host in enumerate(hosts) if host.hold}
    return {
        waiter: Wait(frozenset(i for i in holds if waiter in holds[i].hosts), hold.what, hold.since)
        for hold in holds.values()
        for waiter in hold.hosts - holds.keys()
    }


def _start_up_waits(hosts: Sequence[Progress]) -> dict[int, Wait]:
    waits = {}
    for index, host in enumerate(hosts):
        behind = frozenset(i for i, other in enumerate(hosts) if other.stage < host.stage)
        if behind and not host.is_finished:
            waits[index] = Wait(behind, _STAGES[host.stage], host.stage_since)
    return waits
