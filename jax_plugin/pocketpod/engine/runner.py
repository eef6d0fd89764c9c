"""How the plugin runs a program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy.typing as npt

from pocketpod import _native


@dataclasses.dataclass(frozen=True)
class Runner:
    """The steps of a launch, on engine arrays that each have a piece for every device.

    The plugin makes the calls itself so that the first five can be built-in functions. That keeps
    a launch cheap, and keeps Ctrl-C from landing after its arguments have been donated.
    """

    start: Callable[[list[jax.Array], bool], Any]
    """Starts a run on these arguments, with a token if the flag is set."""
    take_token: Callable[[Any], object]
    take_results: Callable[[Any], list[jax.Array]]
    is_ready: Callable[[jax.Array], bool]
    wait: Callable[[Any], object]
    """Waits for a token, and raises if its run failed."""
    import_array: Callable[[int, Sequence[_native.HostView]], jax.Array]
    """An array for the parameter with that index, from dense row-major pieces."""
    read: Callable[[jax.Array, int], tuple[npt.NDArray[Any], bool]]
    """A piece of a ready array, and whether that is anything but the piece's very own memory."""
    is_brief: bool
    """Whether an idle engine runs it quickly and without fail: on one device, within `start`."""
