"""Estimates the memory that a program takes on each chip. docs/memory.md has the method."""
