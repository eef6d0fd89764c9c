"""Checks how many processes can share a pod, and names hosts in messages. It imports no JAX."""

from collections.abc import Iterable

from pocketpod import config, topology
from pocketpod.executors import select


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_hosts(hosts: Iterable[int]) -> str:
    """Returns a phrase such as "host 1" or "hosts 0, 2 and 3"."""
    ordered = sorted(hosts)
    return f"{'host' if len(ordered) == 1 else 'hosts'} {join_words(ordered)}"


def check_count(settings: config.Settings, processes: int, label: str, *, may_split: bool) -> None:
    """Raises a SettingError that starts with `label` unless `processes` can share the pod.

    With `may_split`, processes may also divide one host's chips, as with TPU_PROCESS_BOUNDS.
    """
    if processes == 1:
        return
    pod = topology.describe(settings.topology, settings.slices)
    if len(pod.sites) > select.MAX_SPMD_DEVICES:
        raise config.SettingError(
            f"{label}: {pod.title} has {len(pod.sites)} devices, and several processes share "
            f"at most {select.MAX_SPMD_DEVICES}. Run it in one process, or take a smaller topology."
        )
    if not select.can_span_hosts(settings):
        raise config.SettingError(
            f"{label}: programs that span hosts run as spmd, so several processes cannot have the "
            f"mode {settings.mode}. Take auto or spmd, or run it in one process."
        )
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
