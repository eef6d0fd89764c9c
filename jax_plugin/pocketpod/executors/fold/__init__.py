"""The fold executor: a program for many devices, run once on one. See docs/architecture.md."""

from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.executor import compile_program

__all__ = ["Unfoldable", "compile_program"]
