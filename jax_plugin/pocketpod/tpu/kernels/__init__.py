"""Runs a Pallas kernel as a TensorCore does, and holds it to the chip's memory.

A kernel's arithmetic and control flow become ordinary XLA code. That calls the machine in
xla_plugin/kernels/ for each access, DMA and semaphore, which is where mistakes are caught.
`pocketpod.compat.pallas` reads JAX's own forms of a kernel, and drives what is here.
"""
