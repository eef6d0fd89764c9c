"""Estimates the time that a program takes on the pod. docs/cost.md has the method."""
