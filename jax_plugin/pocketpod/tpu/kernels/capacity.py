"""What a kernel keeps in a core's VMEM and SMEM, and how much of those it may use."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Self

from pocketpod.topology import Chip
from pocketpod.tpu.flags import TpuFlags
from pocketpod.tpu.kernels.views import LANES, SUBLANES

VMEM, SMEM = "VMEM", "SMEM"
SMEM_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Allocation:
    name: str
    memory: str
    element_type: str
    """XLA's name for the type, such as "bf16"."""
    element_bits: int
    shape: Sequence[int]
    role: str
    """A phrase such as "input block" or "scratch"."""
    copies: int = 1
    is_scoped: bool = True
    """Whether it counts against the kernel's limit. What XLA has put into VMEM does not."""

    @property
    def bytes(self) -> int:
        """The size of all copies. In VMEM that includes the least padding that any layout has."""
        shape = [*self.shape]
        if self.memory == VMEM and shape:
            shape[-1] += -shape[-1] % LANES
            if len(shape) > 1 and shape[-2] > SUBLANES // 2:
                shape[-2] += -shape[-2] % SUBLANES
        return self.copies * -(-math.prod(shape) * self.element_bits // 8)


@dataclasses.dataclass(frozen=True)
class Demand:
    """A lower bound on a kernel's use. Mosaic's compiler adds spilled registers and the like."""

    kernel: str
    allocations: Sequence[Allocation]
    """The allocations that are alive when VMEM is at its fullest, and likewise for SMEM."""
    vmem_limit_bytes: int | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"allocations": [Allocation(**a) for a in fields["allocations"]]})


@dataclasses.dataclass(frozen=True)
class Budget:
    """Some of a kernel's allocations, and a limit on their sum."""

    memory: str
    allocations: Sequence[Allocation]
    limit: int
    origin: str
    """A phrase that says what the limit is."""
    can_be_raised: bool = False

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.allocations)


def budgets(demand: Demand, chip: Chip, flags: TpuFlags) -> list[Budget]:
    """Returns all that the kernel must keep to. A capacity comes before a limit within it."""
    in_vmem = [each for each in demand.allocations if each.memory == VMEM]
    in_smem = [each for each in demand.allocations if each.memory == SMEM]
    capacity = f"all that a {chip.name} core has"
    found = [Budget(SMEM, in_smem, SMEM_BYTES, capacity)]
    found.append(Budget(VMEM, in_vmem, chip.vmem_bytes, capacity))
    if demand.vmem_limit_bytes is not None:
        limit, origin = demand.vmem_limit_bytes, "its vmem_limit_bytes"
    elif flags.scoped_vmem_limit_kib is not None:
        limit, origin = flags.scoped_vmem_limit_kib * 1024, "set by xla_tpu_scoped_vmem_limit_kib"
    else:
        limit, origin = chip.default_vmem_limit_bytes, f"a kernel's default on a {chip.name}"
    if limit < chip.vmem_bytes:
        scoped = [each for each in in_vmem if each.is_scoped]
        found.append(Budget(VMEM, scoped, limit, origin, can_be_raised=True))
    return found
