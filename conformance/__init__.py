"""Runs JAX's own tests on pocketpod and on the cpu backend, and compares them by name."""
