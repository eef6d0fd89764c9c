"""The dry executor, which computes only a program's small arrays. See docs/dry-mode.md."""

from pocketpod.executors.dry.executor import compile_program

__all__ = ["compile_program"]
