"""Compiler options that keep XLA:CPU away from its known bugs.

Before jaxlib 0.12.2, XLA:CPU fuses a reduction with the ops around it for the YNNPACK library, and
gets some of those fusions wrong. A broadcast that feeds a batched dot gives wrong numbers, and so
does a dot that feeds a sum (jax-ml/jax 39103). Operands of rank 7 crash it (jax-ml/jax 40412).
"""

import os
import re
from collections.abc import Sequence

from jax._src import lib

_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
# A dot or a convolution on its own is right, and keeps the bits that the cpu backend gives.
_SINGLE_OPS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_FIRST_RIGHT_JAXLIB = (0, 12, 2)

FAILS_ON_WIDENING_DOTS = lib.version < _FIRST_RIGHT_JAXLIB
"""Whether a dot from bfloat16 to float32 may fail, as it does if its result is transposed."""


def with_workarounds(overrides: Sequence[tuple[str, object]]) -> list[tuple[str, object]]:
    """Returns a program's compiler options, changed as the installed jaxlib needs."""
    if lib.version >= _FIRST_RIGHT_JAXLIB or _turns_ynnpack_off(overrides):
        return [*overrides]
    return [*(dict(overrides) | {_FUSIONS: _SINGLE_OPS}).items()]


def _turns_ynnpack_off(overrides: Sequence[tuple[str, object]]) -> bool:
    flagged = re.findall(rf"--{_FUSIONS}=(\S*)", os.environ.get("XLA_FLAGS", ""))
    return dict(overrides).get(_FUSIONS, flagged[-1] if flagged else None) == ""
