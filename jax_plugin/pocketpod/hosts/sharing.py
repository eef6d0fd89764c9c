"""How many processes can share a pod, and in which settings. Needs no JAX."""

from collections.abc import Iterable

from pocketpod import config, topology
from pocketpod.executors import select


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_hosts(hosts: Iterable[int]) -> str:
    """Such as "host 1" or "hosts 0, 2 and 3"."""
    ordered = sorted(hosts)
    return f"{'host' if len(ordered) == 1 else 'hosts'} {join_words(ordered)}"


def check_process_count(
    settings: config.Settings, processes: int, label: str, *, may_split: bool
) -> None:
    """Raises SettingError unless that many, which the user knows as `label`, can share the pod.

    With `may_split`, a host's chips can be shared too, as TPU_PROCESS_BOUNDS allows on a pod.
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
