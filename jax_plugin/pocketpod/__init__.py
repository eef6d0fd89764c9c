"""A TPU pod for JAX, made of ordinary CPUs.

Select it with `JAX_PLATFORMS=pocketpod`, with `pocketpod run`, or with `configure`. Importing this
package changes nothing, and does not import JAX.
"""

import importlib

from pocketpod.config import SettingError
from pocketpod.errors import DryRunWarning, ShardingGroupWarning
from pocketpod.inspection import analyze
from pocketpod.plugin import configure
from pocketpod.sharding import shard_alike

__all__ = [
    "DryRunWarning",
    "SettingError",
    "ShardingGroupWarning",
    "analyze",
    "configure",
    "shard_alike",
]


def __getattr__(name: str) -> object:
    if name in ("testing", "transfer"):  # These take long to import.
        return importlib.import_module(f"pocketpod.{name}")
    if name == "__version__":
        return importlib.import_module("pocketpod.version").release()
    raise AttributeError(f"module 'pocketpod' has no attribute {name!r}")
