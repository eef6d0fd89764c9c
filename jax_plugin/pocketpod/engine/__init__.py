"""Compiles and runs programs for the plugin, with the XLA:CPU in the user's own jaxlib."""

from pocketpod.engine.engine import Engine

__all__ = ["Engine"]
