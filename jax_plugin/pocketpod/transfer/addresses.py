"""Parses server addresses, which are `host:port`, followed by `/secret` if that is random."""

import dataclasses
import ipaddress
import re
import socket
from typing import Self

from pocketpod.errors import error

LOOPBACK = "127.0.0.1"
_PATTERN = re.compile(
    r"(?:tcp://)?(?:\[(?P<ipv6>[^\]\s]+)\]|(?P<host>[^/\s]*?))(?::(?P<port>[0-9]{1,5}))"
    r"(?:/(?P<secret>\w*))?"
)
_IPV4_COMPATIBLE = ipaddress.IPv6Network("::/96")  # This range includes the loopback address.


@dataclasses.dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: str = dataclasses.field(default="", repr=False)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        if not isinstance(text, str):
            raise TypeError(f"An address is a string, not a {type(text).__name__}.")
        found = _PATTERN.fullmatch(text.strip())
        if not found or int(found["port"]) > 65535:
            shown = re.sub(r"(?<=\d)/.+", "/...", text[:100])
            raise ValueError(
                f"{shown!r} is not an address. Give what a server's address() returns, or a host "
                "and a port as in 10.0.0.2:5000 or [::1]:5000."
            )
        host = found["ipv6"] or found["host"] or LOOPBACK
        return cls(host, int(found["port"]), found["secret"] or "")

    def __str__(self) -> str:
        """Returns `host:port`, without the secret."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[str]:
        """Returns the host's IP addresses."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as cause:
            raise error("UNAVAILABLE", f"Cannot find the host {self.host!r}: {cause}") from None
        numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        return [*dict.fromkeys(socket.getnameinfo(entry[4], numeric)[0] for entry in found)]


def reachable_host(bound: str) -> str:
    """Returns `bound`, or for a wildcard, the first address that other machines may reach."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return bound
    import psutil

    by_name = psutil.net_if_addrs()
    interfaces = [by_name.get(name, []) for _, name in socket.if_nameindex()]
    for entries in interfaces:
        primary = next((e.address for e in entries if e.family == socket.AF_INET), LOOPBACK)
        if not ipaddress.IPv4Address(primary).is_loopback:
            return primary
    if ":" in bound:
        for text in (e.address for each in interfaces for e in each if e.family == socket.AF_INET6):
            ip = ipaddress.IPv6Address(text)
            if not (ip.is_link_local or ip.is_site_local or ip in _IPV4_COMPATIBLE):
                return str(ip)
    return LOOPBACK
