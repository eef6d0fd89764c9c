"""The user's source lines, as JAX leaves them on equations."""

from jax._src import core, source_info_util


def line_of(equation: core.JaxprEqn) -> str:
    """Returns a line such as "train.py:41", or an empty string."""
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return f"{frame.file_name}:{frame.start_line}" if frame else ""
