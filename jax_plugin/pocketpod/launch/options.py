"""The flags of `pocketpod run` that are no settings, such as --hosts, and their variables."""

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
        """Returns None if nothing asks for hosts. Raises SettingError for an invalid value."""
        hosts, timeout, fail_host, restarts = (
            _Given.of(flags, name) for name in ("hosts", "timeout", "fail_host", "restarts")
        )
        if settings.as_host is not None and hosts:
            raise config.SettingError(
                f"--as-host runs one host without the others, and {hosts.label} runs all. "
                "Leave one out."
            )
        count = _parse_hosts(hosts, settings) if hosts else 1
        options = cls(
            count,
            config.parse_duration(timeout.text, timeout.label) if timeout else None,
            _parse_fail_host(fail_host, count) if fail_host else None,
            _parse_restarts(restarts) if restarts else 0,
        )
        # Variables are set for many runs, and a lone host never waits for another.
        has_flag = any(each and each.is_flag for each in (hosts, timeout, restarts))
        return options if has_flag or count > 1 or options.restarts else None


@dataclasses.dataclass(frozen=True)
class _Given:
    """A value that the user has given, with the flag or the variable that it came through."""

    label: str
    text: str

    @classmethod
    def of(cls, flags: argparse.Namespace, name: str) -> Self | None:
        if (text := getattr(flags, name)) is not None:
            return cls("--" + name.replace("_", "-"), text)
        text = config.variable(config.RUN_VARIABLES[name])
        return cls(config.RUN_VARIABLES[name], text) if text else None

    @property
    def is_flag(self) -> bool:
        return self.label.startswith("--")

    def invalid(self, advice: object) -> config.SettingError:
        return config.SettingError(f"{self.label}={self.text!r:.100} is not valid. {advice}")


def is_quiet(flags: argparse.Namespace) -> bool:
    given = _Given.of(flags, "quiet")
    try:
        return given is not None and config.parse_switch(given.text)
    except ValueError as error:
        assert given
        raise given.invalid(error) from None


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


def _parse_hosts(given: _Given, settings: config.Settings) -> int:
    word = given.text.strip().lower()
    if word == "all":
        hosts = topology.describe(settings.topology, settings.slices).hosts
    elif re.fullmatch(r"\+?[0-9]{1,9}", word) and int(word) > 0:
        hosts = int(word)
    else:
        raise given.invalid("It takes a whole number from 1 on, or all.")
    asked = f"{given.label}{' ' if given.is_flag else '='}{word}"
    sharing.check_count(settings, hosts, asked, may_split=False)
    if hosts > _MAX_HOSTS:
        raise config.SettingError(
            f"{asked}: one machine runs at most {_MAX_HOSTS} processes, and these are "
            f"{hosts:,}. Take a divisor of that, or rehearse one host with --mode dry --as-host."
        )
    return hosts


def _parse_fail_host(given: _Given, hosts: int) -> InjectedFailure:
    if hosts == 1:
        raise config.SettingError(
            f"{given.label} counts programs that span hosts, so it needs --hosts with at least 2."
        )
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*@\s*([0-9]{1,18})\s*", given.text)
    if not found or int(found[1]) >= hosts or int(found[2]) < 1:
        raise given.invalid(
            f"It takes a host from 0 to {hosts - 1} and a program from 1 on, as in {hosts - 1}@20."
        )
    return InjectedFailure(int(found[1]), int(found[2]))


def _parse_restarts(given: _Given) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", given.text):
        raise given.invalid("It takes a whole number from 0 on.")
    return int(given.text)
