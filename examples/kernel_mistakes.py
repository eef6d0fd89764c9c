"""A Pallas kernel with three mistakes that `interpret=True` forgives and a TPU does not.

    pocketpod run --topology v5e-4 kernel_mistakes.py

The kernel multiplies two matrices. It copies the second one in from HBM by itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def matmul(
    x: jax.Array,
    y: jax.Array,
    *,
    rows: int = 128,
    sums_last: bool = True,
    waits_first: bool = True,
    interpret: bool = False,
) -> Any:
    depth, columns = 128, y.shape[1]

    def in_order(outer: Any, inner: Any) -> tuple[Any, Any]:
        return (outer, inner) if sums_last else (inner, outer)

    def multiply(x_ref: Any, y_hbm: Any, out_ref: Any, y_ref: Any, copied: Any) -> None:
        _, k = in_order(pl.program_id(0), pl.program_id(1))
        copy = pltpu.async_copy(y_hbm.at[pl.ds(k * depth, depth)], y_ref, copied)
        if waits_first:
            copy.wait()
        out_ref[...] = jnp.where(k == 0, 0, out_ref[...]) + x_ref[...] @ y_ref[...]
        if not waits_first:
            copy.wait()

    return pl.pallas_call(
        multiply,
        jax.ShapeDtypeStruct((len(x), columns), x.dtype),
        grid=in_order(len(x) // rows, len(y) // depth),
        in_specs=[pl.BlockSpec((rows, depth), in_order), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec((rows, columns), lambda *step: (in_order(*step)[0], 0)),
        scratch_shapes=[pltpu.VMEM((depth, columns), y.dtype), pltpu.SemaphoreType.DMA],
        interpret=interpret,
    )(x, y)


def main() -> None:
    random = np.random.default_rng(0)
    x, y = (
        random.integers(-4, 5, shape).astype(np.float32) for shape in ((4096, 256), (256, 1024))
    )
    versions: dict[str, dict[str, Any]] = {
        "Blocks that are too large": {"rows": 2048},
        "A sum along the grid's first axis": {"sums_last": False},
        "A read before the DMA's wait": {"waits_first": False},
        "No mistake": {},
    }
    for title, options in versions.items():
        interpreted = matmul(jnp.asarray(x), jnp.asarray(y), interpret=True, **options)
        print(f"{title}. With interpret=True it is right: {np.array_equal(interpreted, x @ y)}")
        try:
            product = matmul(jnp.asarray(x), jnp.asarray(y), **options).block_until_ready()
            print(f"Here it is right: {np.array_equal(product, x @ y)}")
        except jax.errors.JaxRuntimeError as error:
            print(error, end="\n\n")


if __name__ == "__main__":
    main()
