"""Tells a script's own forks from those by which the launcher starts hosts.

A process that a script forks has the pod's objects but none of their threads, and must leave them
alone. A host is forked from a template before any of them is in use, and takes them over.
"""

import contextlib
import os
from collections.abc import Callable, Iterator


class TemplateError(BaseException):
    """An import in a template has asked for what each host must do for itself."""


class _State:
    is_template = False
    host_pid = template_pid = 0


_state = _State()


def process_id() -> int:
    """Returns a number that changes when a script forks, and stays when a host is started."""
    pid = os.getpid()
    return _state.template_pid if pid == _state.host_pid else pid


def after_fork(function: Callable[[], None]) -> None:
    """Calls `function` in each process that the script forks."""
    os.register_at_fork(after_in_child=lambda: None if _state.is_template else function())


def refuse_in_template() -> None:
    if _state.is_template:
        raise TemplateError


@contextlib.contextmanager
def template() -> Iterator[None]:
    """Makes this process a template within the block. Every process that leaves it is a host."""
    _state.is_template, _state.template_pid = True, os.getpid()
    try:
        yield
    finally:
        _state.is_template, _state.host_pid = False, os.getpid()
