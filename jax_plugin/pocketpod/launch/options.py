"""The flags of `pocketpod run` that make it a launcher of hosts."""

import argparse
import dataclasses
import re
from typing import Self

from pocketpod import config, topology
from pocketpod.hosts import sharing

# Every two hosts have a connection with a thread at each end, and Linux allows 32,768 by default.
_MAX_HOSTS = 128


@dataclasses.dataclass(frozen=True)
class InjectedFailure:
    """The value of --fail-host: which host dies, and at which of its launches that span hosts."""

    host: int
    launch: int

    def __str__(self) -> str:
        return f"{self.host}@{self.launch}"


@dataclasses.dataclass(frozen=True)
class Options:
    hosts: int
    timeout: float | None
    fail_host: InjectedFailure | None
    restarts: int

    @classmethod
    def parse(cls, flags: argparse.Namespace, settings: config.Settings) -> Self | None:
        """Returns None if no flag asks for hosts. Raises SettingError if a flag is invalid."""
        if {flags.hosts, flags.timeout, flags.fail_host, flags.restarts} == {None}:
            return None
        if settings.as_host is not None and flags.hosts is not None:
            raise config.SettingError(
                "--as-host runs one host without the others, and --hosts runs all. Leave one out."
            )
        hosts = _parse_hosts("1" if flags.hosts is None else flags.hosts, settings)
        return cls(
            hosts,
            None if flags.timeout is None else _parse_timeout(flags.timeout),
            None if flags.fail_host is None else _parse_fail_host(flags.fail_host, hosts),
            0 if flags.restarts is None else _parse_restarts(flags.restarts),
        )


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--hosts", metavar="N", help="how many processes share the pod's hosts, or all"
    )
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        help="how long a host may wait for another (default: without end)",
    )
    group.add_argument(
        "--fail-host",
        metavar="H@K",
        help="in the first attempt, kill host H at its K-th program that spans hosts",
    )
    group.add_argument("--restarts", metavar="N", help="how often to start a failed job again")


def _invalid(flag: str, text: str, wanted: str) -> config.SettingError:
    return config.SettingError(f"{flag}={text!r:.100} is not valid. It takes {wanted}.")


def _parse_hosts(text: str, settings: config.Settings) -> int:
    word = text.strip().lower()
    if word == "all":
        hosts = topology.describe(settings.topology, settings.slices).hosts
    elif re.fullmatch(r"\+?[0-9]{1,9}", word) and int(word) > 0:
        hosts = int(word)
    else:
        raise _invalid("--hosts", text, "a whole number from 1 on, or all")
    sharing.check_count(settings, hosts, f"--hosts {word}", may_split=False)
    if hosts > _MAX_HOSTS:
        raise config.SettingError(
            f"--hosts {word}: one machine runs at most {_MAX_HOSTS} processes, and these are "
            f"{hosts:,}. Take a divisor of that, or rehearse one host with --mode dry --as-host."
        )
    return hosts


def _parse_timeout(text: str) -> float:
    try:
        return config.parse_duration(text)
    except ValueError as error:
        raise config.SettingError(f"--timeout={text!r:.100} is not valid. {error}") from None


def _parse_fail_host(text: str, hosts: int) -> InjectedFailure:
    if hosts == 1:
        raise config.SettingError(
            "--fail-host counts programs that span hosts, so it needs --hosts with at least 2."
        )
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*@\s*([0-9]{1,18})\s*", text)
    if not found or int(found[1]) >= hosts or int(found[2]) < 1:
        wanted = f"a host from 0 to {hosts - 1} and a program from 1 on, as in {hosts - 1}@20"
        raise _invalid("--fail-host", text, wanted)
    return InjectedFailure(int(found[1]), int(found[2]))


def _parse_restarts(text: str) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", text):
        raise _invalid("--restarts", text, "a whole number from 0 on")
    return int(text)
