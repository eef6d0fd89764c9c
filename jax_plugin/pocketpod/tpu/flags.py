"""Compiler options that only a TPU's compiler has, and that XLA:CPU would refuse."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# An option that is merely unknown may be a typing error, so it is still refused.
_TPU_ONLY = """(?:megascale_|xla_(?:
    tpu_ | jf_ | sc_ | mosaic_ | msa_ | megascale_ | lhs_ | latency_hiding_scheduler_ | should_
    | enable_async_ | enable_[a-z]+_trace | always_enable_ | max_concurrent_ | spmd_threshold_
    | xprof_ | vf_ | pf_ | gf_ | sparse_core_ | memory_scheduler
    | all_(?:gather|reduce)_latency_bound_ | reduce_scatter_latency_bound_
))"""
_NAME = re.compile(_TPU_ONLY, re.VERBOSE)
_FLAG = re.compile(rf"""(?<!\S)--?({_TPU_ONLY}\w*)(?:=(?:"[^"]*"|'[^']*'|\S*))?""", re.VERBOSE)
_MOST_NAMED = 3
_noted = threading.Lock()


def without(options: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    options = [*options]
    _note(sorted(name for name, _ in options if _NAME.match(name)))
    return [each for each in options if not _NAME.match(each[0])]


def drop_from_xla_flags() -> None:
    """Takes the TPU's flags out of XLA_FLAGS, since XLA aborts over one that it does not know."""
    if names := _FLAG.findall(os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = _FLAG.sub("", os.environ["XLA_FLAGS"]).strip()
        _note(names)


def _note(names: Sequence[str]) -> None:
    """Prints a note, once in a process. A warning could be turned into an error by a filter."""
    if names and _noted.acquire(blocking=False):
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(names[:_MOST_NAMED]) + more
        print(f"pocketpod: TPU-only compiler options are ignored: {listed}.", file=sys.stderr)
