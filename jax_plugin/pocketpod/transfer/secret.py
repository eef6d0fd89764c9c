"""The secrets of transfer servers, which are either generated at random or typed by a user."""

import os
import re
import secrets

from pocketpod import _native

VARIABLE = "POCKETPOD_TRANSFER_SECRET"

# A secret's own text says whether it is random. So both sides agree on that however it reached
# them, and no peer can make the other skip the key stretching of a typed secret.
_RANDOM = re.compile(rb"random_[0-9a-f]{32}")


def generate() -> str:
    return f"random_{secrets.token_hex(16)}"


def from_environment() -> str | None:
    """Returns the value of POCKETPOD_TRANSFER_SECRET, or None if it is unset or blank."""
    return os.environ.get(VARIABLE, "").strip() or None


def normalize(secret: str | bytes) -> bytes:
    """Returns the secret without the whitespace around it, which a file or a shell easily adds."""
    if not isinstance(secret, str | bytes):
        raise TypeError(f"A secret is a string, not a {type(secret).__name__}.")
    stripped = (
        secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
    ).strip()
    if not stripped:
        raise ValueError("The secret is empty. Leave it out to get a random one.")
    return stripped


def to_native(secret: str | bytes) -> _native.Secret:
    """Returns the native object that derives keys from the secret and caches stretched ones."""
    text = normalize(secret)
    return _native.Secret.random(text) if _RANDOM.fullmatch(text) else _native.Secret.typed(text)
