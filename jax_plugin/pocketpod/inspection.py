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

    engine = plugin.active().engine
    program = stages.open_up(function)
    if isinstance(program, stages.Request):
        described = engine.describe(program.code, program.options)
    elif compiled := _native.program_of_executable(program.get_memory_stats):
        described = compiled.description
    else:
        raise RuntimeError("This jaxlib reads memory figures in a new way. Upgrade pocketpod.")
    pod = topology.deserialize(program.devices[0].serialized_pod)
    limit = plugin.settings().limit_on(pod)
    return Analysis(
        **vars(summary.analyze(AnalysisContext(described, pod, limit, xla.user_source())))
    )
