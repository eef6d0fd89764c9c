"""What `pocketpod.analyze` returns."""

import dataclasses
from typing import Any

from pocketpod import _native
from pocketpod.analysis import text
from pocketpod.analysis.memory import Memory


@dataclasses.dataclass(frozen=True, repr=False)
class Analysis:
    name: str
    memory: Memory

    @property
    def fits(self) -> bool:
        """Whether the program has room on devices that hold nothing but its arguments."""
        return self.memory.limit_bytes is None or self.memory.total_bytes <= self.memory.limit_bytes

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as for JSON."""
        memory = dataclasses.asdict(self.memory)
        memory["total_bytes"] = self.memory.total_bytes
        memory["largest"] = [each | {"shape": list(each["shape"])} for each in memory["largest"]]
        return {"name": self.name, "fits": self.fits, "memory": memory}

    def __repr__(self) -> str:
        size, memory = _native.format_bytes, self.memory
        limit = "" if memory.limit_bytes is None else f" of {size(memory.limit_bytes)}"
        return (
            f"{self.name} {'fits' if self.fits else 'does not fit'}: an estimated "
            f"{size(memory.total_bytes)}{limit} on each device.\n"
            f"Arguments {size(memory.argument_bytes)}, outputs {size(memory.output_bytes)} (of "
            f"which {size(memory.alias_bytes)} donated), temporaries {size(memory.temp_bytes)}.\n"
            f"{text.table(memory.largest)}"
        )
