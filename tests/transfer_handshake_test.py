"""The handshake and the tags, against another implementation of the protocol."""

import contextlib
import os
import secrets
import socket
import struct
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests import transfer_reference as reference
from tests.support import start_server

BYTES = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint8)
FEW = BYTES[:10]
ID = struct.pack("<Q", 1)
PERMISSION_DENIED, UNAUTHENTICATED = 7, 16
NOBODY = 65534


@pytest.fixture
def server():
    with start_server() as server:
        yield server


def secret_of(server):
    return server.address().partition("/")[2]


@contextlib.contextmanager
def pull_from_reference(server, secret, local_socket=0):
    """Yields the connection, its pending array, and the reference's end once the Pull has come."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = server.connect(f"127.0.0.1:{listener.getsockname()[1]}", secret=secret)
        pulled = connection.pull(5, FEW, timeout=60)
        with reference.End(listener.accept()[0]) as end:
            end.admit(secret, local_socket)
            end.expect(reference.PULL)
            yield connection, pulled, end


@pytest.mark.parametrize(
    ("address", "secret"),
    [("127.0.0.1:0", None), ("127.0.0.1:0", "0" * 32), ("127.0.0.1:0/word", None)],
    ids=["random", "typed in hex", "typed in the address"],
)
def test_the_reference_pulls_from_a_server(address, secret):
    with (
        start_server(address, secret=secret) as server,
        reference.connect(server.address()) as control,
        reference.connect(server.address()) as stream,
    ):
        server.await_pull(5, BYTES)
        control.dial(secret or secret_of(server))
        stream.dial(secret or secret_of(server), is_stream=True)
        control.send(reference.PULL, reference.pull_of_bytes(5, BYTES.size))
        ticket = control.expect(reference.GRANT)[8:]
        stream.send(reference.FETCH, ticket + struct.pack("<qq", 0, BYTES.size))
        stream.expect(reference.DATA)
        assert stream.read(BYTES.size) == BYTES.tobytes()
        control.send(reference.DONE, ID)
        assert control.expect(reference.CONFIRM) == ID


@pytest.mark.parametrize("secret", ["random_" + "5a" * 16, "open sésame"])
def test_a_connection_pulls_from_the_reference(server, secret):
    with pull_from_reference(server, secret) as (_, pulled, end):
        end.send(reference.INLINE, ID + reference.string(FEW.tobytes()))
        np.testing.assert_array_equal(pulled, FEW)
        assert end.expect(reference.DONE) == ID


def test_each_server_has_a_salt_and_a_random_secret_of_its_own(server):
    def salt_of(server):
        with reference.connect(server.address()) as end:
            return end.expect(reference.GREETING)[:16]

    with start_server() as other:
        assert salt_of(server) == salt_of(server) != salt_of(other)
        assert secret_of(server) != secret_of(other)
    assert secret_of(server).startswith("random_")


def test_a_server_says_why_it_refuses_a_replayed_frame(server):
    server.await_pull(5, FEW)
    with reference.connect(server.address()) as end:
        end.dial(secret_of(server))
        pull = end.encode(reference.PULL, reference.pull_of_bytes(5, FEW.size))
        end.socket.sendall(pull + pull)
        end.expect(reference.INLINE)
        with pytest.raises(reference.RefusedError, match=f"{UNAUTHENTICATED}, .*replayed"):
            end.expect(reference.INLINE)
    np.testing.assert_array_equal(server.connect(server.address()).pull(5, FEW, timeout=60), FEW)


def test_an_answer_without_tags_fails_the_pull(server):
    with pull_from_reference(server, secret_of(server)) as (_, pulled, end):
        end.socket.sendall(reference.frame(reference.INLINE, ID + reference.string(FEW.tobytes())))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNAUTHENTICATED: .*injected"):
            pulled.block_until_ready()


def as_another_user(unix_socket, call):
    """Makes `call` on the socket as another user, so that it has that user's credentials."""
    if os.geteuid() != 0:
        pytest.skip("Only root can act as another user.")
    code = (
        "import os, socket, sys\n"
        f"try: os.seteuid({NOBODY})\n"
        "except OSError: sys.exit(77)\n"
        f"socket.socket(fileno={unix_socket.fileno()}).{call}"
    )
    command = [sys.executable, "-I", "-S", "-c", code]
    result = subprocess.run(command, pass_fds=[unix_socket.fileno()], check=False)
    if result.returncode == 77:
        pytest.skip("There is no other user here.")
    result.check_returncode()


def unix_name(number):
    return f"\0pocketpod-transfer-{number:x}"


def test_a_servers_unix_socket_admits_only_its_own_user(server):
    with (
        reference.connect(server.address()) as by_tcp,
        socket.socket(socket.AF_UNIX) as own,
        socket.socket(socket.AF_UNIX) as foreign,
    ):
        name = unix_name(by_tcp.dial(secret_of(server)))
        own.connect(name)
        reference.End(own).dial(secret_of(server))
        as_another_user(foreign, f"connect({name!r})")
        with pytest.raises(reference.RefusedError, match=f"{PERMISSION_DENIED}, .*0 and {NOBODY}"):
            reference.End(foreign).dial(secret_of(server))


def test_a_puller_stays_on_tcp_if_the_unix_socket_is_another_users(server):
    number = secrets.randbits(63) + 1
    with socket.socket(socket.AF_UNIX) as foreign:
        foreign.bind(unix_name(number))
        as_another_user(foreign, "listen()")
        with pull_from_reference(server, secret_of(server), number) as (connection, pulled, end):
            end.send(reference.INLINE, ID + reference.string(FEW.tobytes()))
            np.testing.assert_array_equal(pulled, FEW)
            assert connection.transport == "tcp"
        with reference.End(foreign.accept()[0]) as tried:
            assert tried.socket.recv(1) == b""
