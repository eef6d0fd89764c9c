"""The version of this pocketpod."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def release() -> str:
    """Returns the version that the package was installed with, such as "0.2.0"."""
    import importlib.metadata  # It takes long to import.

    return importlib.metadata.version("pocketpod")


@functools.cache
def build() -> str:
    """Returns the release and a hash of its code, which tells two commits of one release apart."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.glob("_native*.so")]):
        digest.update(path.read_bytes())
    return f"{release()}+{digest.hexdigest()[:16]}"
