"""The rules for DMAs and semaphores."""

from collections.abc import Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core
from jax._src.pallas import primitives, utils

from pocketpod.compat.pallas import references
from pocketpod.compat.pallas.interpreter import Rule, Site
from pocketpod.tpu.kernels.kernel import Unsupported
from pocketpod.tpu.kernels.machine import Target
from pocketpod.tpu.kernels.views import View


def addressees(equation: core.JaxprEqn, axes: Collection[Hashable]) -> tuple[set[Hashable], bool]:
    """Returns the axes along which an equation names a device, and whether it names a core."""
    if equation.primitive.name == "dma_start":
        device, core_index = equation.params["tree"].unflatten(equation.invars)[4], None
    elif equation.primitive.name == "semaphore_signal":
        device, core_index = equation.params["args_tree"].unflatten(equation.invars)[3:]
    else:
        return set(), False
    if not isinstance(device, dict):
        return set() if device is None else {*axes}, core_index is not None
    names = {*jax.tree.leaves([*device])}
    return names & {*axes}, core_index is not None or bool(names - {*axes})


def _target(site: Site, device: Any, id_type: Any, core_index: Any = None) -> Target:
    if device is None:
        return Target(None, core_index)
    axes: Any = site.interpreter.context.addressed_axes
    sizes = tuple(axes.values())
    mesh = utils.MeshInfo(sizes, tuple(axes), utils.strides_from_shape(sizes))
    number, on_cores = primitives.device_id_to_logical(
        mesh, jax.tree.map(jnp.asarray, device), id_type, site.interpreter.step.device.__getitem__
    )
    return Target(number, next(iter(on_cores.values()), core_index))


def _dma_start(
    site: Site, *operands: Any, tree: Any, device_id_type: Any, add: bool, **_: Any
) -> None:
    source, destination, received, sent, device = tree.unflatten(operands)
    if add or received is None:
        raise Unsupported("has a DMA that adds or signals nothing, which is for SparseCores.")
    target = _target(site, device, device_id_type)

    def start(source: View, destination: View, sent: View | None, received: View) -> None:
        site.interpreter.machine.start_dma(source, destination, sent, received, target)

    references.with_views(start, [source, destination, sent, received])


def _dma_wait(site: Site, *operands: Any, tree: Any, **_: Any) -> None:
    # A wait for the sending side has both the ends and the semaphores swapped.
    _, copied, semaphore, *_ = tree.unflatten(operands)
    references.with_views(site.interpreter.machine.await_dma, [semaphore, copied])


def _semaphore_signal(
    site: Site, *operands: Any, args_tree: Any, device_id_type: Any, **_: Any
) -> None:
    semaphore, transforms, amount, device, core_index = args_tree.unflatten(operands)
    target = _target(site, device, device_id_type, core_index)
    site.interpreter.machine.signal(references.resolve(semaphore, transforms), amount, target)


def _semaphore_wait(site: Site, *operands: Any, args_tree: Any, **params: Any) -> None:
    # JAX 0.10.2 has `decrement` among the operands.
    semaphore, transforms, amount, *flags = args_tree.unflatten(operands)
    machine, view = site.interpreter.machine, references.resolve(semaphore, transforms)
    machine.wait(view, amount)
    if not (flags[0] if flags else params["decrement"]):
        machine.signal(view, amount, Target())


def _semaphore_read(site: Site, *operands: Any, args_tree: Any) -> jax.Array:
    return site.interpreter.machine.poll(references.resolve(*args_tree.unflatten(operands)))


def _get_barrier_semaphore(site: Site, **_: Any) -> View:
    return View.of(site.interpreter.context.barrier)


RULES: dict[str, Rule] = {
    "dma_start": _dma_start,
    "dma_wait": _dma_wait,
    "semaphore_signal": _semaphore_signal,
    "semaphore_wait": _semaphore_wait,
    "semaphore_read": _semaphore_read,
    "get_barrier_semaphore": _get_barrier_semaphore,
}
