"""Reads each chip's rates from rates.csv, in which every number stands with its source."""

import csv
import dataclasses
import functools
from pathlib import Path

from pocketpod.tpu.flags import TpuFlags

_FASTEST_P_STATE = 7


@dataclasses.dataclass(frozen=True)
class Rates:
    """How fast one generation of TPU is. Rates are in a second, and bandwidths in bytes."""

    # The peaks of one device, as Google publishes them.
    bfloat16_flops: float
    hbm_bandwidth: float
    int8_speedup: float
    """The peak for this type over that for bfloat16. It is 1 on a chip that has to convert."""
    int4_speedup: float
    fp8_speedup: float
    mxu_size: float
    """The side of the square tile that a matrix unit holds."""
    vector_flops: float
    """The elementwise ops on 32 bits that the vector units can do."""
    transcendentals: float
    """The exponentials, logarithms, reciprocals and the like that their own unit can take."""
    clock_ratio: float
    """The clock at which a core runs by default, over the one that the peaks assume."""
    vmem_bytes: float
    """The VMEM of one core."""
    scoped_vmem_bytes: float
    """The part of it that one fusion may use for its tiles."""

    # What XLA's own ops achieve on one device.
    hbm_efficiency: float
    """The share of HBM's peak that a long copy reaches."""
    hbm_latency_seconds: float
    """The wait of a fusion for its first read and its last write."""
    fusion_seconds: float
    """The time of the smallest fusion, if its arrays are in VMEM."""
    scalar_seconds: float
    """The time of a step that runs on the scalar unit alone."""
    mxu_efficiency: float
    """The share of the time that the matrix units are busy, in a product that waits for nothing."""
    ragged_dot_efficiency: float
    """The same in XLA's kernel for ragged dots."""
    ragged_sum_efficiency: float
    """The same in its kernel for those that contract the ragged dimension."""
    tile_bytes: float
    """The VMEM that a product takes for each element of a tile of its result."""
    stall_share: float
    """The share of its time that a unit adds to a fusion in which another is just as busy."""
    vector_efficiency: float
    """The share of `vector_flops` that is left beside loads, stores and stalls."""
    lane_reduction_ops: float
    """The vector ops that take as long as reducing one row across its lanes."""
    sort_step_ops: float
    """The same for moving one element through one stage of a sorting network."""
    index_seconds: float
    """The time that a gather or a scatter takes for each index."""
    indexed_efficiency: float
    """The bandwidth of the rows that a gather or a scatter picks in HBM, over that of a copy."""
    launch_seconds: float
    """The time that the device takes to start a program."""
    shortest_call_seconds: float
    """The time of a program that does next to nothing, including its start."""

    # What Pallas kernels achieve on one device.
    kernel_start_seconds: float
    """The time to enter and leave a kernel, without its first and last copies."""
    kernel_step_seconds: float
    """The time of a pipeline's bookkeeping in each step, in which nothing else is computed."""
    kernel_mxu_efficiency: float
    """The share of the matrix units' rate that a kernel's products reach."""
    kernel_load_ops: float
    """The elementwise ops that take as long as a load from VMEM."""
    kernel_store_ops: float
    kernel_shuffle_ops: float
    """The same for a move between lanes, as in a transpose."""
    kernel_exposure: float
    """The share of the less busy of the matrix and vector units' time that is not hidden."""

    # The links of one chip, which its devices share. All bandwidths are one way.
    ici_bandwidth: float
    """The peak of one link between chips."""
    dcn_bandwidth: float
    """The peak from a chip to other slices."""
    ici_efficiency: float
    dcn_efficiency: float
    """The shares of those two peaks that collectives achieve."""
    dcn_latency_seconds: float
    """The time of one round of messages between slices, however small."""
    mesh_efficiency: float
    """What is left of that for a gather along several axes that do not wrap around."""
    hop_seconds: float
    """The latency from one chip to the next."""
    collective_seconds: float
    """The cost of starting a collective."""
    host_bandwidth: float
    """What copies to or from the host achieve on one device, while all devices copy."""
    host_copy_seconds: float
    """The cost of starting such a copy."""

    @property
    def achieved_hbm_bandwidth(self) -> float:
        """The bandwidth of a long copy within HBM, counting what it reads and what it writes."""
        return self.hbm_bandwidth * self.hbm_efficiency


@functools.cache
def of(chip: str) -> Rates:
    """Returns the rates of the chip with that name."""
    return read(Path(__file__).with_suffix(".csv"), chip)


def with_flags(chip: Rates, flags: TpuFlags) -> Rates:
    """Returns the rates under the flags that give a fusion more VMEM or raise the clock."""
    if flags.scoped_vmem_limit_kib:
        limit = min(flags.scoped_vmem_limit_kib * 1024, chip.vmem_bytes)
        chip = dataclasses.replace(chip, scoped_vmem_bytes=limit)
    if flags.dvfs_p_state == _FASTEST_P_STATE:
        chip = dataclasses.replace(chip, clock_ratio=1)
    return chip


def read(table: Path, chip: str) -> Rates:
    """Reads a chip's rates. The rows for the chip "*" hold wherever it has none of its own."""
    rows = [*csv.DictReader(table.read_text().splitlines())]
    own = (row for name in ("*", chip) for row in rows if row["chip"] == name)
    return Rates(**{row["rate"]: float(row["value"]) for row in own})
