"""Changes to JAX's internals, all of which are checked before any is made."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax._src import source_info_util, traceback_util

Hook = Callable[[], None]
"""Makes one change. Building a hook raises AttributeError if JAX has nothing that it fits."""


def hide_our_frames() -> None:
    """Or JAX would take our wrappers for the user's code, in tracebacks and source locations."""
    source_info_util.register_exclusion(str(Path(__file__).parent))
    traceback_util.register_exclusion(str(Path(__file__).parent))


def install(*hooks: Hook) -> None:
    for hook in hooks:
        hook()


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> Hook:
    """A hook after which `owner.name(...)` calls `wrapper(original, ...)`.

    The positional parameters that `wrapper` names must be the original's first ones. Of several
    hooks on one name, the last that is installed is called first.
    """
    target = getattr(owner, name)
    expected = _positional_parameters(wrapper)[1:]
    actual = _positional_parameters(target) if expected else []
    if actual[: len(expected)] != expected:
        raise AttributeError(f"{name} takes ({', '.join(actual)}), not ({', '.join(expected)})")

    def hook() -> None:
        original = getattr(owner, name)

        # jaxlib's methods have no qualified name to copy.
        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def wrapped(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return hook


def wrap_property(owner: type, name: str, wrapper: Callable[[Any, Any], object]) -> Hook:
    """A hook after which `x.name` is `wrapper(original, x)`, where `original` is its getter."""
    if not isinstance(getattr(owner, name), property):
        raise AttributeError(f"{name} is no property")

    def hook() -> None:
        setattr(owner, name, property(functools.partial(wrapper, getattr(owner, name).fget)))

    return hook


def picker(function: Callable[..., object], *names: str) -> Callable[..., list[Any]]:
    """Gives the arguments with these names, out of those of a call of `function`."""
    signature = inspect.signature(function)
    if missing := [name for name in names if name not in signature.parameters]:
        raise AttributeError(f"{function.__name__} does not take {', '.join(missing)}")

    def pick(*args: object, **kwargs: object) -> list[Any]:
        arguments = signature.bind(*args, **kwargs).arguments
        return [arguments[name] for name in names]

    return pick


def _positional_parameters(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
