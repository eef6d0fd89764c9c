"""Each chip's peak rates. docs/cost.md has their sources."""

import dataclasses

HOP_SECONDS = 1e-6


@dataclasses.dataclass(frozen=True)
class Speeds:
    """A chip's, in a second. Its devices share them."""

    flops: float
    """In bfloat16."""
    hbm_bytes: float
    link_bytes: float
    """One way, on one link to a neighbour."""
    dcn_bytes: float
    """One way, to other slices."""


SPEEDS = {
    "v4": Speeds(275e12, 1200e9, 45e9, 6.25e9),
    "v5e": Speeds(197e12, 810e9, 45e9, 3.125e9),
    "v5p": Speeds(459e12, 2765e9, 90e9, 6.25e9),
    "v6e": Speeds(918e12, 1638e9, 90e9, 12.5e9),
    "tpu7x": Speeds(2307e12, 7380e9, 100e9, 12.5e9),
}
