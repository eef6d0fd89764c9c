"""The server, which offers arrays, and its connections, which pull them from others."""

import atexit
import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from pocketpod import _native
from pocketpod.errors import error
from pocketpod.transfer import addresses, arguments, receiving, sending, trees
from pocketpod.transfer import secret as secrets
from pocketpod.transfer.addresses import Address
from pocketpod.transfer.arguments import Timeout
from pocketpod.transfer.receiving import WAIT_SECONDS

_CHUNK_BYTES = range(1 << 16, 32 << 20)


def start_transfer_server(
    client: Any,
    address: str = f"{addresses.LOOPBACK}:0",
    transport_addresses: Sequence[str] = (),
    max_num_parallel_copies: int = 8,
    transfer_size: int = 256 << 20,
    supports_pinned_allocator: bool = False,
    use_raw_buffers: bool = False,
    *,
    transport: str = "auto",
    secret: str | bytes | None = None,
) -> "TransferServer":
    """Starts a server. Each process that offers or pulls arrays needs one.

    Args:
        client: a client, as in JAX. Whichever it is, the server takes arrays of every backend.
        address: where to listen. Port 0 picks a free one. Only this machine reaches the default.
        transport_addresses: has no effect, since all data goes through `address`.
        max_num_parallel_copies: the most streams to one peer. The number of cores limits them too.
        transfer_size: the most bytes that a stream fetches at a time, clamped to 64 KiB to 32 MiB.
        supports_pinned_allocator: has no effect.
        use_raw_buffers: has no effect. Donating an offered array is always safe.
        transport: "auto" uses a Unix socket to processes of this machine, and "tcp" never does.
        secret: what a peer must know to pull, and what `connect` uses by default. The default is
            `POCKETPOD_TRANSFER_SECRET`, or else a random one that `address()` carries. Stretching
            one that you chose takes about 0.1 s, here and at the first pull from each server.

    Returns:
        A `TransferServer` that is already listening.

    Raises:
        TypeError: if `client` is not a client, or `address` or `secret` is not a string.
        ValueError: if `address` or `transport` is invalid, `secret` is blank, or a limit is < 1.
        jax.errors.JaxRuntimeError: if the server cannot listen on `address`.

    Example:
        server = transfer.start_transfer_server(jax.devices()[0].client)
    """
    if isinstance(client, str) or not hasattr(client, "platform"):
        raise TypeError(
            f"The first argument is a client such as jax.devices()[0].client, not {client!r}."
        )
    choice = str(transport).strip().lower()
    if choice not in ("auto", "tcp"):
        raise ValueError(f'transport is "auto" or "tcp", not {transport!r}.')
    if max_num_parallel_copies < 1 or transfer_size < 1:
        raise ValueError("max_num_parallel_copies and transfer_size must be positive.")
    if secret is None:
        secret = secrets.from_environment()
    settings = _Settings(
        local=choice == "auto",
        streams=min(max_num_parallel_copies, max(2, len(os.sched_getaffinity(0)))),
        chunk_bytes=min(max(transfer_size, _CHUNK_BYTES.start), _CHUNK_BYTES.stop),
    )
    return TransferServer(Address.parse(address), secret, settings)


@dataclasses.dataclass(frozen=True)
class _Settings:
    local: bool
    streams: int
    chunk_bytes: int


@dataclasses.dataclass(frozen=True)
class _Endpoint:
    name: str
    hosts: tuple[str, ...]
    port: int
    secret: _native.Secret


class TransferServer:
    """Offers arrays to other processes, and opens connections to their servers.

    `start_transfer_server` makes one. It closes at the end of a `with`, or when it is dropped.
    """

    def __init__(self, address: Address, secret: str | bytes | None, settings: _Settings) -> None:
        in_address = address.secret or (secrets.generate() if secret is None else "")
        self._secrets = weakref.WeakValueDictionary[bytes, _native.Secret]()
        self._secret = self._shared_secret(in_address or secret or "")
        host = address.resolve()[0]
        try:
            self._server = _native.Server(host, address.port, self._secret, settings.local)
        except jax.errors.JaxRuntimeError as cause:
            if not str(cause).startswith("UNAVAILABLE"):
                raise
            reason = str(cause).rpartition(": ")[2]
            raise error("UNAVAILABLE", f"Cannot listen on {address}: {reason}") from None
        self._address = Address(addresses.reachable_host(host), self._server.port, in_address)
        self._settings = settings
        self._memory = _native.BlockRecycler(trees.ALLOCATOR)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A signal handler may close the server in mid-pull.
        self._peers: dict[_Endpoint, _native.Peer] = {}
        self._is_closed = False
        _open_servers.add(self)
        weakref.finalize(self, _keep_busy_peers, self._peers, self._pid).atexit = False

    def address(self) -> str:
        """Returns the address that another process passes to `connect`.

        Returns:
            `host:port`, followed by `/secret` unless the secret came from `secret=` or from
            `POCKETPOD_TRANSFER_SECRET`. Keep an address with a secret out of logs.

        Example:
            address = server.address()
        """
        secret = self._address.secret
        return f"{self._address}/{secret}" if secret else str(self._address)

    def await_pull(self, uuid: int, arrays: Any, timeout: Timeout = None) -> None:
        """Offers a pytree to one pull, with the values that it has now, and returns at once.

        The offer holds the arrays' memory until it is pulled, is cancelled or expires.

        Args:
            uuid: the offer's id, an integer from 0 to 2**64 - 1.
            arrays: a pytree of JAX arrays, NumPy arrays or scalars.
            timeout: when the offer expires, as seconds, a timedelta or a datetime. None is never.

        Raises:
            TypeError: if `uuid`, `timeout` or a leaf has the wrong type, as a tracer does.
            ValueError: if `uuid` is out of range, or a leaf is deleted or unreduced.
            jax.errors.JaxRuntimeError: if `uuid` is already on offer, or the server is closed.

        Example:
            server.await_pull(7, {"w": jnp.arange(4.0)}, timeout=30)
        """
        number, seconds = arguments.uuid(uuid), arguments.seconds(timeout)
        self._check_open()
        sending.offer(arrays, lambda outgoing: self._server.offer(number, outgoing, seconds))

    def cancel(self, uuid: int) -> bool:
        """Withdraws an offer, even in the middle of its pull.

        Args:
            uuid: the id that was given to `await_pull`.

        Returns:
            True if the offer was still pending, and False otherwise.

        Raises:
            TypeError, ValueError: if `uuid` is not an integer from 0 to 2**64 - 1.
            jax.errors.JaxRuntimeError: if the server is closed.

        Example:
            was_pending = server.cancel(7)
        """
        self._check_open()
        return self._server.cancel(arguments.uuid(uuid))

    def wait_until_pulled(self, uuid: int, timeout: Timeout = None) -> None:
        """Waits until a puller has received all of an offer, so that this process may exit.

        Args:
            uuid: the id that was given to `await_pull`.
            timeout: how long to wait, as seconds, a timedelta or a datetime. None sets no limit.

        Raises:
            TypeError, ValueError: if `uuid` or `timeout` is invalid.
            jax.errors.JaxRuntimeError: if the offer ends in any other way, if `timeout` passes
                first, or if the server is closed.

        Example:
            server.wait_until_pulled(7, timeout=30)
        """
        number, seconds = arguments.uuid(uuid), arguments.seconds(timeout)
        self._check_open()
        end = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not self._server.await_pulled(number, min(WAIT_SECONDS, end - time.monotonic())):
            if time.monotonic() >= end:
                raise error("DEADLINE_EXCEEDED", f"Nobody has pulled the uuid {number} yet.")

    def connect(self, address: str, *, secret: str | bytes | None = None) -> "TransferConnection":
        """Makes a connection to another server, from which this process can pull.

        Args:
            address: what the other server's `address()` returned, or `host:port`.
            secret: the other server's secret, unless `address` carries one. The default is this
                server's own.

        Returns:
            A `TransferConnection`. Its first pull opens it, and fails if the server is unreachable.

        Raises:
            TypeError, ValueError: if `address` is not an address, or `secret` is not a secret.
            jax.errors.JaxRuntimeError: if the host name is unknown, or this server is closed.

        Example:
            connection = server.connect(address)
        """
        self._check_open()
        parsed = Address.parse(address)
        given = parsed.secret or secret
        peer_secret = self._secret if given is None else self._shared_secret(given)
        return TransferConnection(
            self, _Endpoint(str(parsed), (*parsed.resolve(),), parsed.port, peer_secret)
        )

    def close(self) -> None:
        """Drops the offers, fails the pulls that are under way, and frees the port.

        It does nothing if the server is already closed, or in a forked child.

        Example:
            server.close()
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_closed = True
            closables = [self._server, *self._peers.values(), self._memory]
            self._peers.clear()
        for closable in closables:
            closable.close()  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._is_closed}TransferServer on {self._address}>"

    def _check_open(self) -> None:
        if self._is_closed:
            raise error("FAILED_PRECONDITION", "The transfer server is closed.")
        if os.getpid() != self._pid:
            raise error(
                "FAILED_PRECONDITION", "A forked process must start a transfer server of its own."
            )

    def _shared_secret(self, secret: str | bytes) -> _native.Secret:
        """Returns one object for equal secrets, so that their users share peers and keys."""
        return self._secrets.setdefault(secrets.normalize(secret), secrets.to_native(secret))

    def _peer(self, endpoint: _Endpoint) -> _native.Peer:
        """Returns the peer that all connections to `endpoint` share. The caller holds the lock."""
        peer = self._peers.get(endpoint)
        if peer is None:
            for other, known in list(self._peers.items()):
                if known.is_idle and not known.link:
                    self._peers.pop(other, None)
            arguments = (*vars(endpoint).values(), *dataclasses.astuple(self._settings))
            peer = self._peers[endpoint] = _native.Peer(*arguments)
        self._check_open()
        return peer


class TransferConnection:
    """A connection from `TransferServer.connect`. Many threads may pull through it at once."""

    def __init__(self, server: TransferServer, endpoint: _Endpoint) -> None:
        self._server = server
        self._endpoint = endpoint

    def pull(self, uuid: int, xs: Any, timeout: Timeout = None) -> Any:
        """Fetches an offer, which need not have been made yet.

        For pocketpod's devices this returns at once, and a failed transfer raises in whatever waits
        for the arrays. For other devices this call waits, and raises the error itself.

        Args:
            uuid: the id that the other process gives to `await_pull`.
            xs: a pytree of the offer's structure, with a `jax.ShapeDtypeStruct` for each array. Its
                shardings may differ from the offer's.
            timeout: the limit for the whole transfer, as seconds, a timedelta or a datetime.

        Returns:
            The offered pytree, with the shardings of `xs`.

        Raises:
            TypeError, ValueError: if `uuid`, `timeout` or a leaf of `xs` is invalid.
            jax.errors.JaxRuntimeError: if this process's server is closed, or the transfer fails.
                docs/transfer.md lists the causes.

        Example:
            weights = connection.pull(7, {"w": jax.ShapeDtypeStruct((4,), jnp.float32)}, timeout=30)
        """
        number, seconds = arguments.uuid(uuid), arguments.seconds(timeout)
        server = self._server

        server._check_open()

        def start(incoming: _native.Incoming) -> Callable[[], None]:
            with server._lock:
                peer = server._peer(self._endpoint)
                return functools.partial(peer.cancel, peer.pull(number, incoming, seconds))

        return receiving.pull(xs, server._memory, start)

    @property
    def transport(self) -> str | None:
        """The transport in use: "local" or "tcp", or None while the connection is not open.

        Example:
            is_local = connection.transport == "local"
        """
        peer = self._server._peers.get(self._endpoint)
        return peer.link if peer else None

    def __repr__(self) -> str:
        return f"<TransferConnection to {self._endpoint.name}>"


_open_servers: weakref.WeakSet[TransferServer] = weakref.WeakSet()
_busy_peers: set[_native.Peer] = set()


def _keep_busy_peers(peers: dict[_Endpoint, _native.Peer], pid: int) -> None:
    """Keeps a dropped server's peers alive until their pulls have finished."""
    if os.getpid() != pid:
        return
    _busy_peers.update(peers.values())
    for peer in list(_busy_peers):
        peer.close_when_idle()
        if peer.is_idle:
            _busy_peers.discard(peer)


@atexit.register
def _close_all() -> None:
    """Closes all servers, or a program that waits for a pull would keep the process from ending."""
    for server in list(_open_servers):
        server.close()
    _busy_peers.clear()
