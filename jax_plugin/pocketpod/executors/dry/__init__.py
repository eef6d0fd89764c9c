"""The dry executor: of a program, it runs only what is small. See docs/dry-mode.md."""

from pocketpod.executors.dry.executor import compile_program

__all__ = ["compile_program"]
