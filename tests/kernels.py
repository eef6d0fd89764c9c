"""What the tests of Pallas kernels share."""

import inspect
import re

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

like = jax.ShapeDtypeStruct.like
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
TILE = pltpu.VMEM((8, 128), np.float32)


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


def rows(index_map, count=8, **options):
    return pl.BlockSpec((count, 128), index_map, **options)


def cores(count):
    make = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
    return make(axis_name="core", num_cores=count)


def line_with(text, function):
    """Returns "file:line" for the line of the function that has the text."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def fault_of(function, *arguments):
    """Returns the message with which the call fails while it runs."""
    compiled = jax.jit(function).lower(*arguments).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT: The Pallas") as raised:
        jax.block_until_ready(compiled(*arguments))
    return re.sub(r"\n-{10}.*", "", str(raised.value), flags=re.DOTALL)
