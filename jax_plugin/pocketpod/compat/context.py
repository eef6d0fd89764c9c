"""What the hooks need of the layers above `compat`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from jax.extend.mlir import ir

from pocketpod import _native
from pocketpod.compat.callbacks import CallbackTable
from pocketpod.compat.patching import Feature
from pocketpod.config import Settings

if TYPE_CHECKING:
    from pocketpod.compat.distributed import Membership
    from pocketpod.compat.observation import Observer
    from pocketpod.compat.thread_guard import ThreadGuard


class HookContext(Protocol):
    """`pocketpod.activation.Activation` implements this."""

    plugin: _native.Plugin
    settings: Settings
    callbacks: CallbackTable
    thread_guard: "ThreadGuard"

    @property
    def membership(self) -> "Membership": ...
    @property
    def recorder(self) -> "Observer": ...
    def read_settings(self) -> Settings: ...
    def enable(self, features: Feature) -> None: ...
    def prepare_backend(self) -> None: ...
    def rewrite_body(self, code: bytes) -> ir.Module: ...
    def cache_salt(self) -> str: ...
    def saved_device_ids(self, executable: bytes) -> Sequence[int]: ...
    def saved_program(self, executable: bytes) -> tuple[bytes, bytes]: ...
    def allow_uncomputed_read(self, *, is_large: bool) -> None: ...
    def moving_uncomputed(self) -> AbstractContextManager[None]: ...
