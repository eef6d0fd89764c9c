"""Chooses the executor for a program. Other modules ask at most whether a run is dry.

The launcher imports this too, so it imports JAX and each executor only when they are needed.
"""

import functools
from typing import TYPE_CHECKING

from pocketpod import version
from pocketpod.config import Settings
from pocketpod.errors import error

if TYPE_CHECKING:
    from pocketpod.executors.interface import CompileRequest, Executable, Executor

FOLD_ABOVE_DEVICES = 16
"""The mode auto folds programs on more devices. Up to here, partitioned code is cheap to run."""

MAX_SPMD_DEVICES = 256
"""Beyond this, XLA:CPU runs out of threads for a collective's participants and deadlocks."""


def choose(settings: Settings, devices: int, *, has_mesh_kernels: bool = False) -> "Executor":
    """Returns the executor for a program on that many devices.

    Under spmd, each device would run a kernel with remote DMA for the whole mesh.
    """
    if settings.mode == "dry":
        from pocketpod.executors import dry

        return dry.compile_program
    most_unfolded = 1 if settings.mode == "fold" or has_mesh_kernels else FOLD_ABOVE_DEVICES
    if settings.mode == "spmd" or devices <= most_unfolded:
        return _spmd
    return functools.partial(_fold, may_fall_back=settings.mode == "auto")


def may_need_gloo(settings: Settings) -> bool:
    """Returns whether a program that spans hosts may run as spmd, whose collectives use Gloo."""
    return settings.mode in ("auto", "spmd")


def cache_salt(settings: Settings) -> str:
    """Returns what decides a program's code beyond the parts of JAX's own cache key."""
    dry_limit = settings.dry_limit if settings.is_dry else None
    return f"{version.build()} {settings.mode} {dry_limit} {settings.pose_as_tpu}"


def _spmd(request: "CompileRequest") -> "Executable":
    from pocketpod.executors import spmd

    name, devices = request.program.name, request.program.options.device_count
    if devices > MAX_SPMD_DEVICES:
        raise error(
            "RESOURCE_EXHAUSTED",
            f"{name} spans {devices} devices, and the mode spmd runs a program on at most "
            f"{MAX_SPMD_DEVICES}. Use the mode auto or fold, or a smaller mesh.",
        )
    return spmd.compile_program(request)


def _fold(request: "CompileRequest", *, may_fall_back: bool) -> "Executable":
    from pocketpod.executors import fold

    name, devices = request.program.name, request.program.options.device_count
    try:
        return fold.compile_program(request)
    except fold.Unfoldable as cause:
        refusal = f"{name} cannot be folded because of {cause}."
    if devices > MAX_SPMD_DEVICES:
        raise error(
            "UNIMPLEMENTED",
            f"{refusal} It spans {devices} devices, and an unfolded program runs on at most "
            f"{MAX_SPMD_DEVICES}. Use a smaller mesh, with the mode auto.",
        )
    if not may_fall_back:
        raise error("UNIMPLEMENTED", f"{refusal} The modes auto and spmd run it unfolded.")
    return _spmd(request)
