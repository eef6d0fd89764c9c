"""Distributes the key that authenticates the connections between the hosts of a job.

Anybody who reaches the coordinator can read its store, so the key is never stored in plain text.
"""

import contextlib
import hashlib
import secrets

import jax

from pocketpod import _native
from pocketpod.hosts import bootstrap
from pocketpod.hosts.control_channel import CONTROL_CHANNEL
from pocketpod.transfer import secret

_KEY_BYTES = 32
_SALT_BYTES = 16


def source(count: int) -> str:
    """Returns where this host's secret comes from. All `count` hosts must give the same answer."""
    if _from_launcher(count):
        return "that of pocketpod run"
    return secret.VARIABLE if secret.from_environment() else "none"


def agree(all_gather: bootstrap.StoreAllGather, index: int, count: int) -> bytes:
    """Returns the same key on every host, or raises SettingError on every host.

    `pocketpod run` hands its hosts a key. Under other launchers, hosts get one from host 0 and mix
    in POCKETPOD_TRANSFER_SECRET, which keeps out even those who can write to the store.
    """
    if key := _from_launcher(count):
        return key
    key = _distribute(all_gather, index)
    if given := secret.from_environment():
        salt = derive(key, b"salt")[:_SALT_BYTES]
        key = derive(key, secret.to_native(given).key_for(salt))
    # This digest depends on the sealed key too, so a reader cannot test guesses against it.
    digests = all_gather(derive(key, b"check").hex())
    names = {digest: f"secret {i}" for i, digest in enumerate(dict.fromkeys(digests), 1)}
    bootstrap.check_same(
        [names[digest] for digest in digests],
        "secret",
        f"Give each the same {secret.VARIABLE}. If they have, then another "
        "program is writing to the coordinator's store.",
    )
    return key


def derive(key: bytes, message: bytes) -> bytes:
    """Returns a keyed hash of `message`, which reveals neither the key nor the message."""
    return hashlib.blake2b(message, key=key, digest_size=_KEY_BYTES).digest()


def _from_launcher(count: int) -> bytes | None:
    """Returns the launcher's key, or None unless `pocketpod run` started all `count` hosts."""
    return (
        bytes.fromhex(CONTROL_CHANNEL.worker.key)
        if CONTROL_CHANNEL.worker and CONTROL_CHANNEL.worker.count == count
        else None
    )


def _distribute(all_gather: bootstrap.StoreAllGather, index: int) -> bytes:
    """Returns a key that host 0 generates and seals to each host's public key.

    A host whose box or public key was damaged keeps a key of its own, so that all hosts find out.
    """
    pair, key = _native.KeyPair(), secrets.token_bytes(_KEY_BYTES)
    public_keys = all_gather(pair.public_key.hex())
    boxes = [""] * len(public_keys)
    if index == 0:
        for host, theirs in enumerate(public_keys):
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
                boxes[host] = pair.seal(key, bytes.fromhex(theirs)).hex()
    box = all_gather(boxes if index == 0 else None)[0][index]
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        key = pair.unseal(bytes.fromhex(box))
    return key
