"""Checks how many processes can share a pod, and names hosts in messages. It imports no JAX."""

import itertools
import resource
from collections.abc import Collection, Iterable

from pocketpod import config, topology

_MIN_RANGE = 4


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def list_hosts(hosts: Iterable[int]) -> list[str]:
    """Returns the indices in order, with a range such as "3-63" for each run of four or more."""
    listed: list[str] = []
    for _, pairs in itertools.groupby(enumerate(sorted(hosts)), lambda pair: pair[1] - pair[0]):
        run = [str(host) for _, host in pairs]
        listed += run if len(run) < _MIN_RANGE else [f"{run[0]}-{run[-1]}"]
    return listed


def format_hosts(hosts: Collection[int]) -> str:
    """Returns a phrase such as "host 1" or "hosts 0, 2 and 4-63"."""
    return f"{'host' if len(hosts) == 1 else 'hosts'} {join_words(list_hosts(hosts))}"


def allow_many_files() -> None:
    """Raises this process's limit, as hosts take pipes, and a connection for every two of them."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def check_count(settings: config.Settings, processes: int, label: str, *, may_split: bool) -> None:
    """Raises a SettingError that starts with `label` unless `processes` can share the pod.

    With `may_split`, processes may also divide one host's chips, as with TPU_PROCESS_BOUNDS.
    """
    if processes == 1:
        return
    pod = topology.describe(settings.topology, settings.slices)
    fitting = [
        n
        for n in range(1, pod.chips + 1)
        if pod.hosts % n == 0 or (may_split and n % pod.hosts == 0 and pod.chips % n == 0)
    ]
    if processes not in fitting:
        hosts = "1 host" if pod.hosts == 1 else f"{pod.hosts} hosts"
        raise config.SettingError(
            f"{label}: {pod.title} has {hosts}, which {processes} processes cannot share "
            f"evenly. Take {join_words(fitting, 'or')}."
        )
