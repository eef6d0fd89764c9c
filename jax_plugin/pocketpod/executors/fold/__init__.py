"""The fold executor, which runs a program for many devices on one. See docs/architecture.md."""

from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.executor import compile_program

__all__ = ["Unfoldable", "compile_program"]
