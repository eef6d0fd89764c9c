"""The fold executor: a program for many devices, run once on one. See docs/architecture.md."""

from pocketpod.engine.fold.errors import Unfoldable
from pocketpod.engine.fold.executor import prepare

__all__ = ["Unfoldable", "prepare"]
