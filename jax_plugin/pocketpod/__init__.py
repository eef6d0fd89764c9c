"""A TPU pod for JAX, made of ordinary CPUs.

Select it with `JAX_PLATFORMS=pocketpod`, with `pocketpod run`, or with `configure`. Importing this
package changes nothing, and does not import JAX.

PYTEST_DONT_REWRITE: under `pocketpod run` it is imported before pytest, which would warn of that.
"""

import importlib
from typing import TYPE_CHECKING

from pocketpod.config import SettingError
from pocketpod.errors import DryRunWarning, ShardingGroupWarning
from pocketpod.inspection import analyze
from pocketpod.plugin import configure
from pocketpod.sharding import shard_alike

if TYPE_CHECKING:
    from pocketpod.analysis.findings import Finding
    from pocketpod.analysis.memory.usage import Buffer, Memory
    from pocketpod.analysis.summary import Range
    from pocketpod.analysis.timing.collectives import Collective
    from pocketpod.analysis.timing.cost import Unpriced
    from pocketpod.analysis.timing.timeline import Event
    from pocketpod.planning.candidate import Candidate
    from pocketpod.planning.function import plan
    from pocketpod.planning.result import Plan
    from pocketpod.report.display import Analysis

__all__ = [
    "Analysis",
    "Buffer",
    "Candidate",
    "Collective",
    "DryRunWarning",
    "Event",
    "Finding",
    "Memory",
    "Plan",
    "Range",
    "SettingError",
    "ShardingGroupWarning",
    "Unpriced",
    "analyze",
    "configure",
    "plan",
    "shard_alike",
]

# Every JAX process in the environment imports this package, and these take long to import.
_LAZY_SUBMODULES = ("testing", "transfer")
_LAZY_NAMES = {
    "Analysis": "report.display",
    "Buffer": "analysis.memory.usage",
    "Candidate": "planning.candidate",
    "Collective": "analysis.timing.collectives",
    "Event": "analysis.timing.timeline",
    "Finding": "analysis.findings",
    "Memory": "analysis.memory.usage",
    "Plan": "planning.result",
    "Range": "analysis.summary",
    "Unpriced": "analysis.timing.cost",
    "plan": "planning.function",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_SUBMODULES:
        return importlib.import_module(f"pocketpod.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"pocketpod.{_LAZY_NAMES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("pocketpod.version").release()
    raise AttributeError(f"module 'pocketpod' has no attribute {name!r}")
