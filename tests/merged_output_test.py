"""A line that many hosts print is shown once."""

import hypothesis
from hypothesis import strategies as st

from pocketpod.launch.merged_output import HOLD_SECONDS, LineMerger
from tests import jobs

HOSTS = range(6)


def merged(events):
    """Each event is a host, its line and the seconds since the event before."""
    merger, now, shown = LineMerger(len(HOSTS)), 0, []
    for host, line, pause in events:
        now += pause
        shown += merger.take(HOSTS, now)
        merger.add(host, [f"{line}\n".encode()], now)
        shown += merger.take(HOSTS, now)
    return b"".join([*shown, *merger.take((), now)]).decode()


@hypothesis.given(
    st.lists(st.tuples(st.sampled_from(HOSTS), st.sampled_from("abc"), st.sampled_from([0, 0, 3])))
)
def test_each_hosts_lines_can_be_read_back_in_their_order(events):
    for host in HOSTS:
        assert jobs.lines_of(host, merged(events)) == [line for h, line, _ in events if h == host]


@hypothesis.given(st.permutations([*HOSTS] * 4))
def test_shared_lines_are_shown_once_however_the_hosts_take_turns(turns):
    scripts = [iter(["start", f"I am {host}", "step", "step"]) for host in HOSTS]
    lines = merged((host, next(scripts[host]), 0) for host in turns).splitlines()
    assert [lines[0], *lines[-2:]] == ["[hosts 0-5] start", "[hosts 0-5] step", "[hosts 0-5] step"]
    assert sorted(lines[1:-2]) == [f"[host {host}] I am {host}" for host in HOSTS]


def test_a_line_of_a_few_hosts_waits_only_so_long_for_the_rest():
    merger = LineMerger(64)
    for host in (7, 0, 1, 2, 3):
        merger.add(host, [b"saving\n"], 10)
    assert [*merger.take(range(64), 10)] == []
    assert [*merger.take(range(64), 10 + HOLD_SECONDS)] == [b"[hosts 0-3,7] saving\n"]
