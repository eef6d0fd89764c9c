"""Puts wrappers around JAX's internals. `pocketpod.compat.hooks` has the table of them."""

import dataclasses
import enum
import functools
import inspect
import operator
import pkgutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import source_info_util, traceback_util


class Feature(enum.Flag):
    """A part of pocketpod that needs hooks. They are installed when the part is first used."""

    PLUGIN = enum.auto()  # pocketpod is selected, or is asked for a topology.
    POD = enum.auto()  # JAX makes the client of an attached pod.
    COMPILE_ONLY = enum.auto()  # JAX makes compile-only devices.
    POSING = enum.auto()  # This and the next three follow the settings.
    DRY_RUN = enum.auto()
    AS_HOST = enum.auto()
    REPORT = enum.auto()
    FORKED = enum.auto()  # The process is forked from one that has a posing pod.
    COLOCATED_PYTHON = enum.auto()  # The script imports it.
    ORBAX = enum.auto()  # A dry run imports the library of this or of one of the next three.
    ORBAX_SAFETENSORS = enum.auto()
    ARRAY_SERIALIZATION = enum.auto()
    SAFETENSORS = enum.auto()
    TPU_INTERPRETER = enum.auto()  # A kernel is lowered for it. Its hooks get no context.
    SHARD_ALIKE = enum.auto()  # It is called, on any backend. Its hooks get no context.


@dataclasses.dataclass(frozen=True)
class Hook:
    features: Feature
    """The hook is on while any of these is."""
    target: str
    """A function or a property, as "module:name", or an entry, as "module:table[module:key]"."""
    wrapper: str
    """A "module:function" that is called as `wrapper([context,] original, *args, **kwargs)`.

    It gets the `HookContext` if its first parameter is named `context`. The positional parameters
    that it names after `original` must be the target's first ones.
    """
    reason: str
    is_optional: bool = False
    """Whether some supported versions of JAX lack the target."""
    before_jax: tuple[int, ...] | None = None
    """The first version of JAX that no longer needs the hook, if there is one."""
    replaces: bool = False
    """Whether `wrapper(original)` replaces the target for good. Such a hook cannot be off."""


@dataclasses.dataclass(slots=True)
class _Switch:
    is_on: bool = True


class Installer:
    """Turns the hooks of a table on and off, by their features.

    A hook that is turned off stays in place and calls the original, since another library may have
    wrapped it in the meantime.
    """

    def __init__(self, table: Sequence[Hook], package: str) -> None:
        """`package` holds the modules of the wrappers."""
        self._table, self._package = table, package
        self._lock = threading.RLock()
        self._enabled = Feature(0)
        self._switches: dict[Hook, _Switch] = {}

    def installed(self) -> list[Hook]:
        return [*self._switches]

    def enable(self, features: Feature, context: object = None) -> None:
        """Raises AttributeError or ImportError, and changes nothing, if JAX does not fit a hook."""
        if features in self._enabled:
            return
        with self._lock:
            wanted = (each for each in self._table if each.features & features)
            new = [each for each in wanted if each not in self._switches and _is_needed(each)]
            for hook, install in [(each, _prepare(each, self._package, context)) for each in new]:
                self._switches[hook] = install()
            if not self._enabled:
                _hide_our_frames()
            self._set_enabled(self._enabled | features)

    def disable(self, features: Feature) -> None:
        with self._lock:
            self._set_enabled(self._enabled & ~features)

    def _set_enabled(self, features: Feature) -> None:
        self._enabled = features
        for hook, switch in self._switches.items():
            switch.is_on = bool(hook.features & features)


def picker(function: Callable[..., object], *names: str) -> Callable[..., list[Any]]:
    """Returns a function that picks the arguments with these names out of a call of `function`."""
    signature = inspect.signature(function)
    if missing := [name for name in names if name not in signature.parameters]:
        raise AttributeError(f"{function.__name__} does not take {', '.join(missing)}")

    def pick(*args: object, **kwargs: object) -> list[Any]:
        arguments = signature.bind(*args, **kwargs).arguments
        return [arguments[name] for name in names]

    return pick


def _is_needed(hook: Hook) -> bool:
    if hook.before_jax and jax.__version_info__ >= hook.before_jax:
        return False
    return not hook.is_optional or hasattr(*_attribute(hook.target))


def _prepare(hook: Hook, package: str, context: object) -> Callable[[], _Switch]:
    """Checks that the hook fits this JAX, and returns a function that installs it."""
    wrapper = pkgutil.resolve_name(f"{package}.{hook.wrapper}")
    named = _positional_parameters(wrapper)
    if named[:1] == ["context"]:
        assert context, f"The hook on {hook.target} is enabled without a context."
        named, wrapper = named[1:], functools.partial(wrapper, context)
    table, _, key = hook.target.rstrip("]").partition("[")
    owner, name = map(pkgutil.resolve_name, (table, key)) if key else _attribute(hook.target)
    original = owner[name] if key else getattr(owner, name)
    is_property = inspect.isdatadescriptor(original)
    if named[1:] and not (key or is_property):
        actual = _positional_parameters(original)
        if actual[: len(named) - 1] != named[1:]:
            raise AttributeError(
                f"{name} takes ({', '.join(actual)}), not ({', '.join(named[1:])})"
            )
    call, switch = original.__get__ if is_property else original, _Switch()

    # jaxlib's methods have no qualified name to copy.
    @functools.wraps(call, assigned=("__name__", "__doc__"))
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(call, *args, **kwargs) if switch.is_on else call(*args, **kwargs)

    def install() -> _Switch:
        new = wrapper(original) if hook.replaces else property(wrapped) if is_property else wrapped
        (operator.setitem if key else setattr)(owner, name, new)
        return switch

    return install


def _attribute(target: str) -> tuple[Any, str]:
    """Returns the module or the class that has the target, and the target's name in it."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _positional_parameters(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _hide_our_frames() -> None:
    """Keeps JAX from taking our wrappers for the user's code, in tracebacks and source lines."""
    source_info_util.register_exclusion(str(Path(__file__).parent))
    traceback_util.register_exclusion(str(Path(__file__).parent))
