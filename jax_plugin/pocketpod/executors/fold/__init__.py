"""The fold executor: a program for many devices, run once on one. See docs/architecture.md."""

from pocketpod.executors.fold.errors import Unfoldable
from pocketpod.executors.fold.executor import prepare

__all__ = ["Unfoldable", "prepare"]
