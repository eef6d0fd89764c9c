"""Outlines an initializer: a program that makes many arrays from a few keys and scalars.

An unrolled model draws hundreds of weights, each with hundreds of ops, in only a few different
ways. XLA would inline them all. So main is cut into groups of ops, and groups that are alike become
calls of one function, which is partitioned, analyzed and compiled once.

Only keys and scalars pass between the groups. No sharding propagates and nothing large fuses along
those, so a function takes the same memory and time by itself as it does in the whole program.
"""

from pocketpod.compiler.outlining.outline import Call, Function, Outline, outline

__all__ = ["Call", "Function", "Outline", "outline"]
