"""Reads Pallas kernels for a TPU in JAX's own forms, for `pocketpod.tpu.kernels` to run.

Only `lowering` may be imported before the user has imported Pallas.
"""
