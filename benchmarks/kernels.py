"""What Pallas kernels take with all checks on, against JAX's interpreters on the cpu backend."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import pocketpod
from benchmarks import measuring
from benchmarks.results import Row, print_table

_ROUNDS = flags.DEFINE_integer("rounds", 5, "How often each case is timed.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("length", 2048, "The attention's tokens.", lower_bound=128)
_DEVICES = flags.DEFINE_integer("devices", 256, "The devices of the large ring.", lower_bound=8)
_HEADS, _COMPARED_DEVICES = 4, 8


def round_of(function: Callable[..., Any], *arguments: jax.Array) -> measuring.Round:
    return functools.partial(measuring.timed, lambda: jax.block_until_ready(function(*arguments)))


def attention_step(block: int, dtype: str, device: Any) -> measuring.Round:
    length, block = _LENGTH.value, min(block, _LENGTH.value)
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * _HEADS)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)
    with jax.default_device(device):
        attend = splash.make_splash_mha_single_device(
            mask, block_sizes=sizes, interpret=device.platform == "cpu"
        )
    step = jax.jit(jax.grad(lambda *qkv: attend(*qkv).astype(np.float32).sum(), (0, 1, 2)))
    arrays = np.random.default_rng(0).standard_normal((3, _HEADS, length, 128)) / 4
    return round_of(step, *jax.device_put([*arrays.astype(jnp.dtype(dtype))], device))


def ring_all_gather(devices: Sequence[Any], interpret: Any = False) -> Callable[..., jax.Array]:
    """Each device gives rows of the argument, and gets all rows in its part of the result."""
    count = len(devices)

    def gather(x_ref: Any, out_ref: Any, copied: Any, sent: Any, received: Any) -> None:
        own, step = lax.axis_index("ring"), pl.program_id(0)
        left, right = (own - 1) % count, (own + 1) % count

        @pl.when(step == 0)
        def start() -> None:
            pltpu.async_copy(x_ref, out_ref.at[own], copied).wait()
            barrier = pltpu.get_barrier_semaphore()
            pl.semaphore_signal(barrier, device_id=(left,))
            pl.semaphore_wait(barrier)

        part = out_ref.at[(own - step) % count]
        pltpu.async_remote_copy(part, part, sent, received.at[step], (right,)).wait()

    def on_each_device(x: jax.Array) -> Any:
        in_hbm, semaphore = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA
        return pl.pallas_call(
            gather,
            jax.ShapeDtypeStruct((count, *x.shape), x.dtype),
            grid=(count - 1,),
            in_specs=[in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[semaphore, semaphore, semaphore((count - 1,))],
            compiler_params=pltpu.CompilerParams(collective_id=0),
            interpret=interpret,
        )(x)

    mesh, rows = jax.sharding.Mesh(np.array(devices), "ring"), jax.P("ring")
    mapped = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
    )
    return jax.jit(mapped)


def ring_round(devices: Sequence[Any], interpret: Any = False) -> measuring.Round:
    x = np.random.default_rng(0).standard_normal((len(devices) * 8, 128), np.float32)
    gather = ring_all_gather(devices, interpret)
    np.testing.assert_array_equal(gather(x).addressable_data(1).reshape(x.shape), x)
    mesh = jax.sharding.Mesh(np.array(devices), "ring")
    return round_of(gather, jax.device_put(x, jax.NamedSharding(mesh, jax.P("ring"))))


def measure() -> Iterator[Row]:
    pod, cpus, rounds = jax.devices(), jax.devices("cpu"), _ROUNDS.value
    for block, dtype in ((128, "float32"), (128, "bfloat16"), (512, "float32"), (512, "bfloat16")):
        sides = [attention_step(block, dtype, device) for device in (pod[0], cpus[0])]
        ours, interpreted = measuring.medians(sides, rounds)
        yield Row(f"Splash attention, blocks of {block}, {dtype}", "s", ours, interpreted, 1.3)
    sides = [ring_round(pod[:_COMPARED_DEVICES]), ring_round(cpus, pltpu.InterpretParams())]
    ours, interpreted = measuring.medians(sides, rounds)
    yield Row(f"Ring all-gather, {_COMPARED_DEVICES} devices", "s", ours, interpreted, 0.1)
    (ours,) = measuring.medians([ring_round(pod[: _DEVICES.value])], 1)
    yield Row(f"Ring all-gather, {_DEVICES.value} devices", "s", ours, None)


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_num_cpu_devices", _COMPARED_DEVICES)
    pocketpod.configure("v5e-256")
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
