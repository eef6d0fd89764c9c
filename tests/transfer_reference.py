"""The transfer protocol as docs/transfer-protocol.md gives it, on OpenSSL and not on libsodium."""

import hashlib
import itertools
import os
import re
import socket
import struct

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

GREETING, HELLO, WELCOME, FAILURE, PULL, _, INLINE, GRANT, DONE, CONFIRM, _, FETCH, DATA = range(
    1, 14
)
NO_PROOF = bytes(32)


class RefusedError(Exception):
    """The other end has sent a Failure. The arguments are its status code and its message."""


def keyed_hash(key, message):
    return hashlib.blake2b(message, key=key, digest_size=32).digest()


def server_key(secret, salt):
    if re.fullmatch("random_[0-9a-f]{32}", secret):
        return keyed_hash(salt, secret.encode())
    argon = Argon2id(salt=salt, length=32, iterations=2, lanes=1, memory_cost=64 << 10)
    return argon.derive(secret.encode())


def frame(kind, body):
    return struct.pack("<4sHHI", b"ppod", 2, kind, len(body)) + body


def string(text):
    return struct.pack("<I", len(text)) + text


def pull_of_bytes(uuid, size):
    """Returns the body of a Pull, with the id 1, for one bare array of uint8."""
    one_number = struct.Struct("<Iq").pack
    spec = string(b"uint8") + struct.pack("<q", 1) + one_number(1, size) * 2 + one_number(1, 0)
    manifest = string(b"\0") + string(b"*") + struct.pack("<I", 1) + spec + struct.pack("<II", 1, 0)
    return struct.pack("<QQQ", 1, uuid, 0) + manifest


class End:
    """One end of a connection. Its frames have tags once it has dialled or admitted."""

    def __init__(self, connection):
        self.socket = connection
        self.socket.settimeout(60)
        self._private = X25519PrivateKey.generate()
        self._public = self._private.public_key().public_bytes_raw()
        self._tag_out = self._tag_in = lambda _: b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def dial(self, secret, *, is_stream=False):
        """Takes the puller's side of the handshake, and returns the name of the local socket."""
        greeting = self.expect(GREETING)
        key, theirs = server_key(secret, greeting[:16]), greeting[16:]
        hello = self._public + bytes([is_stream])
        transcript = self._exchange(theirs, self._public + theirs)
        transcript += frame(GREETING, greeting) + frame(HELLO, hello + NO_PROOF)
        self.send(HELLO, hello + keyed_hash(key, transcript + b"proof"))
        name, proof = struct.unpack("<Q32s", self.expect(WELCOME))
        transcript += frame(WELCOME, struct.pack("<Q", name) + NO_PROOF)
        assert proof == keyed_hash(key, transcript + b"proof")
        self._start_tags(key, transcript, b"client", b"server")
        return name

    def admit(self, secret, local_socket=0):
        """Takes the server's side of the handshake."""
        greeting = os.urandom(16) + self._public
        key = server_key(secret, greeting[:16])
        self.send(GREETING, greeting)
        hello = self.expect(HELLO)
        transcript = self._exchange(hello[:32], hello[:32] + self._public)
        transcript += frame(GREETING, greeting) + frame(HELLO, hello[:33] + NO_PROOF)
        assert hello[33:] == keyed_hash(key, transcript + b"proof")
        welcome = struct.pack("<Q", local_socket)
        transcript += frame(WELCOME, welcome + NO_PROOF)
        self.send(WELCOME, welcome + keyed_hash(key, transcript + b"proof"))
        self._start_tags(key, transcript, b"server", b"client")

    def encode(self, kind, body):
        header = frame(kind, body)[:12]
        return header + self._tag_out(header) + body + self._tag_out(body)

    def send(self, kind, body):
        self.socket.sendall(self.encode(kind, body))

    def expect(self, kind):
        """Returns the body of the next frame, which must be of that kind."""
        magic, version, found, size = struct.unpack("<4sHHI", self._read_part(12))
        body = self._read_part(size)
        if found == FAILURE:
            raise RefusedError(body[8], body[13:].decode())
        assert (magic, version, found) == (b"ppod", 2, kind)
        return body

    def read(self, size):
        received = b""
        while len(received) < size:
            more = self.socket.recv(size - len(received))
            assert more, "The connection has ended."
            received += more
        return received

    def _read_part(self, size):
        part = self.read(size)
        tag = self._tag_in(part)
        assert self.read(len(tag)) == tag
        return part

    def _exchange(self, theirs, both):
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(theirs))
        return hashlib.blake2b(shared + both).digest()[:32]

    def _start_tags(self, key, transcript, *labels):
        def tagger(label):
            cipher = ChaCha20Poly1305(keyed_hash(key, transcript + label))
            counter = itertools.count()
            return lambda part: cipher.encrypt(next(counter).to_bytes(12, "little"), b"", part)

        self._tag_out, self._tag_in = map(tagger, labels)


def connect(address):
    host, port = address.partition("/")[0].split(":")
    return End(socket.create_connection((host, int(port))))
