"""Defines the object that `pocketpod.analyze` returns."""

from pocketpod.analysis.summary import Summary
from pocketpod.report import terminal


class Analysis(Summary):
    """The estimated memory, time and findings of one call of a program, on one of its devices.

    It prints as text, and shows as a page in a notebook. Sizes are in bytes, and times in seconds.

    Attributes:
        name, pod, devices: the program's name, the pod's, and the number of devices that it spans.
        memory: the `Memory` that the program takes on each device.
        fits: whether `memory.total_bytes` is within the limit. Other live arrays do not count.
        flops, hbm_traffic_bytes: the arithmetic, and what the fused ops read and write.
        seconds: the time that "compute", "memory" and "network" would each take alone.
        bound: the key of the longest of `seconds`.
        step_seconds: a `Range` for the call's time, from a full overlap of those three to none.
        unknown_loops: the source lines of loops whose length depends on data. Each counts once.
        collectives, findings: tuples of `Collective` and of `Finding`.

    Example:
        analysis = pocketpod.analyze(jax.jit(step).lower(state, batch))
        print(analysis.fits, analysis.memory.total_bytes, analysis.step_seconds.high)
        for collective in analysis.collectives:
            print(collective.kind, collective.total_bytes, collective.source)
    """

    def __repr__(self) -> str:
        return terminal.program(self.to_dict())

    def _repr_html_(self) -> str:
        from pocketpod.report import page  # Jinja2 is slow to import.

        return page.program(self.to_dict())
