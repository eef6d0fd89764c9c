"""Lets one host of many run alone, by answering for the others in JAX's ways to reach them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed

from pocketpod.compat import dry
from pocketpod.compat.context import HookContext
from pocketpod.errors import error

# Another thread of this host may be about to set a key.
_MAX_KEY_WAIT_MILLISECONDS = 5000


class _Client:
    """The client of a coordinator that has only this process, made to seem one of `count`."""

    def __init__(self, client: Any, count: int) -> None:
        self._client, self._count = client, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def wait_at_barrier(self, *_args: object, **_kwargs: object) -> None:
        return None

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        return dict.fromkeys(process_ids, 0)

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> Any:
        return self._get(self._client.blocking_key_value_get, key, timeout_in_ms)

    def blocking_key_value_get_bytes(self, key: str, timeout_in_ms: int) -> Any:
        return self._get(self._client.blocking_key_value_get_bytes, key, timeout_in_ms)

    def _get(self, get: Callable[[str, int], object], key: str, milliseconds: int) -> object:
        try:
            return get(key, min(milliseconds, _MAX_KEY_WAIT_MILLISECONDS))
        except jax.errors.JaxRuntimeError as cause:
            if "DEADLINE_EXCEEDED" not in str(cause):
                raise
        raise error(
            "DEADLINE_EXCEEDED",
            f"This host waits for another to set the key {key!r} in jax.distributed's store, and "
            f"with --as-host the other {self._count - 1:,} are absent. Turn off what needs them, "
            "or run with --hosts.",
        )


def pose_in_job(state: Any, index: int, count: int) -> None:
    """Makes a `jax.distributed` that was started for one process say that it is one of many."""
    state.client, state.process_id, state.num_processes = _Client(state.client, count), index, count


def is_posing() -> bool:
    return isinstance(distributed.global_state.client, _Client)


@contextlib.contextmanager
def hidden_from_backends() -> Iterator[None]:
    """Hides the job within the block, as a new backend would wait for the other hosts' devices."""
    state = distributed.global_state
    posed = state.client, state.process_id, state.num_processes
    if not is_posing():
        yield
        return
    state.client, state.process_id, state.num_processes = None, 0, 1
    try:
        yield
    finally:
        state.client, state.process_id, state.num_processes = posed


def allgather(context: HookContext, original: Callable[..., Any], inp: Any, tiled: bool) -> object:
    """Returns this host's own part among zeros, for a value that each host has by itself."""
    if dry.spans_hosts(inp) or jax.process_count() == 1:
        return original(inp, tiled)
    if not dry.fits_gathered(context, own := np.asarray(inp)):
        return original(own, tiled)
    gathered = _zeros_for(context, lambda: original(own, tiled))
    np.split(gathered, jax.process_count())[jax.process_index()][...] = own
    return gathered


def broadcast(
    context: HookContext, original: Callable[..., Any], in_tree: Any, is_source: bool | None = None
) -> object:
    """Returns this host's own values if it is the source, and otherwise zeros."""
    if not (jax.process_index() == 0 if is_source is None else is_source):
        return _zeros_for(context, lambda: original(in_tree, is_source))
    with context.moving_uncomputed():
        results = original(in_tree, is_source)
    return jax.tree.map(lambda own, result: np.asarray(own, result.dtype), in_tree, results)


def save_arrays(
    context: HookContext,
    original: Callable[..., object],
    self: object,
    values: Sequence[object],
    *rest: object,
    **kwargs: object,
) -> object:
    if context.settings.as_host is not None and any(map(dry.spans_hosts, values)):
        raise error(
            "FAILED_PRECONDITION",
            "All hosts save a checkpoint together, and with --as-host the others are absent. Turn "
            "off saving, or run with --hosts.",
        )
    return original(self, values, *rest, **kwargs)


def _zeros_for(context: HookContext, exchange: Callable[[], Any]) -> Any:
    """Runs an exchange for its checks and its use of HBM. Its result is zeros, however large."""
    with context.moving_uncomputed():
        results = exchange()
    context.allow_uncomputed_read(is_large=False)
    return jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), results)
