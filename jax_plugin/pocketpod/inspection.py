"""`pocketpod.analyze`."""

from typing import TYPE_CHECKING

from pocketpod import plugin

if TYPE_CHECKING:
    import jax

    from pocketpod.report.display import Analysis


def analyze(function: "jax.stages.Lowered | jax.stages.Compiled | jax.stages.Traced") -> "Analysis":
    """Estimates what a jitted function takes on the pod, and runs nothing.

    It may be for attached devices or for compile-only ones, and may be too big for them.

        analysis = pocketpod.analyze(jax.jit(step).lower(state, batch))
        assert analysis.fits, analysis

    Raises:
        TypeError: for a function that has not been traced, lowered or compiled.
        ValueError: for one that is for another backend.
    """
    from pocketpod import _native, topology
    from pocketpod.analysis import summary
    from pocketpod.analysis.context import AnalysisContext
    from pocketpod.compat import stages, xla
    from pocketpod.report.display import Analysis

    activation = plugin.active()
    activation.refresh()
    program = stages.open_up(function)
    serialized_pod = program.devices[0].serialized_pod
    if isinstance(program, stages.Request):
        estimate = activation.engine.estimate(program.code, program.options, serialized_pod)
    elif compiled := _native.program_of_executable(program.get_memory_stats):
        estimate = compiled.estimate
    else:
        raise RuntimeError("This jaxlib reads memory figures in a new way. Upgrade pocketpod.")
    pod, ids = topology.deserialize(serialized_pod), [device.id for device in program.devices]
    limit = activation.settings.limit_on(pod)
    context = AnalysisContext(estimate, ids, pod, limit, xla.user_source())
    return Analysis(**vars(summary.analyze(context)))
