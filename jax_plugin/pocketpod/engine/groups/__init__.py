"""Reads a module's sharding groups, has xla_plugin/sharding/ decide on them, and applies that."""

from pocketpod.engine.groups.lowering import Note, lower

__all__ = ["Note", "lower"]
