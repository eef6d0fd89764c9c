"""Shows a line once that many hosts print, with all of their indices in front."""

import collections
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pocketpod.hosts.sharing import list_hosts

HOLD_SECONDS = 2.0
"""A line waits for further hosts until none has printed it for this long."""
_MAX_HELD_BYTES = 1 << 24


class _Line(NamedTuple):
    text: bytes
    time: float


def tag(hosts: Collection[int], count: int) -> bytes:
    """Returns what stands before a line of these hosts, such as "[host 3] " or "[hosts 0-63] "."""
    if len(hosts) == 1:
        return f"[host {min(hosts):>{len(str(count - 1))}}] ".encode()
    return f"[hosts {','.join(list_hosts(hosts))}] ".encode()


class LineMerger:
    """Merges one stream of all hosts. It loses no line, and keeps each host's in their order."""

    def __init__(self, hosts: int) -> None:
        self._queues = [collections.deque[_Line]() for _ in range(hosts)]
        self._holders = collections.defaultdict[bytes, collections.Counter[int]](
            collections.Counter
        )
        """For each held text, how often each host has it in its queue."""
        self._held_bytes = 0

    def add(self, host: int, lines: Iterable[bytes], now: float) -> None:
        for text in lines:
            self._queues[host].append(_Line(text, now))
            self._holders[text][host] += 1
            self._held_bytes += len(text)

    def take(self, live: Collection[int], now: float) -> Iterator[bytes]:
        """Yields the tagged lines that are due. Only the hosts in `live` may print more."""
        while groups := self._first_lines():
            times = {text: max(self._queues[h][0].time for h in groups[text]) for text in groups}
            overdue = {text for text in groups if now - times[text] >= HOLD_SECONDS}
            is_complete = any({*live} <= {*hosts} for hosts in groups.values())
            if not (is_complete or overdue or self._held_bytes > _MAX_HELD_BYTES):
                return
            # A line that another host has further back waits for that host. Of the others, the
            # one that fewest hosts have is least likely to be printed by more.
            text = min(
                groups,
                key=lambda each: (
                    len(self._holders[each]) > len(groups[each]),
                    each not in overdue,
                    len(groups[each]),
                    times[each],
                ),
            )
            self._remove(text, groups[text])
            yield tag(groups[text], len(self._queues)) + text

    def _first_lines(self) -> dict[bytes, list[int]]:
        groups: dict[bytes, list[int]] = {}
        for host, queue in enumerate(self._queues):
            if queue:
                groups.setdefault(queue[0].text, []).append(host)
        return groups

    def _remove(self, text: bytes, hosts: list[int]) -> None:
        for host in hosts:
            self._queues[host].popleft()
        self._held_bytes -= len(text) * len(hosts)
        self._holders[text] -= collections.Counter(hosts)
        if not self._holders[text]:
            del self._holders[text]
