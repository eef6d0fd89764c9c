"""The pods that a plan compares, from the names and ranges that a user types."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

from pocketpod import topology
from pocketpod.config import SettingError


@dataclasses.dataclass(frozen=True)
class Pod:
    """Names a pod and gives its size. Unlike a `Topology`, it lists no devices or links."""

    topology: str
    """The slice's name as the user gave it. It may say more than `name`, as "v5e-8" does."""
    name: str
    chip: str
    slices: int
    chips: int
    devices: int

    @property
    def label(self) -> str:
        return label_of(self.topology, self.slices)

    @property
    def title(self) -> str:
        """The name that an analysis gives the pod."""
        return topology.title_of(self.name, self.slices)

    @property
    def facts(self) -> dict[str, int | str]:
        """The values that every candidate has, by the names that stand for them."""
        return {name: getattr(self, name) for name in FACTS}


FACTS = ("topology", "slices", "chips", "devices")


def label_of(name: str, slices: int) -> str:
    """Returns the short name that a table gives a pod, such as "2 x v5e-16"."""
    return name if slices == 1 else f"{slices} x {name}"


def names_in(texts: Iterable[str]) -> list[str]:
    """Returns the slices' names in lists such as "v5p-128,v6e-16..256", each of them once."""
    entries = (entry.strip() for text in texts for entry in text.split(","))
    names: dict[str, str] = {}
    for entry in filter(None, entries):
        for name in _expand(entry):
            names.setdefault(_describe(name).serialized, name)
    if not names:
        raise SettingError("A plan needs at least one topology, such as v6e-256.")
    return [*names.values()]


def combine(names: Sequence[str], slices: Sequence[int]) -> list[Pod]:
    """Returns a pod for each name and each number of slices."""
    pods = []
    for name in names:
        _describe(name, max(slices))
        one = _describe(name)
        pods += [
            Pod(name, one.name, one.chip.name, n, n * one.chips, n * len(one.sites)) for n in slices
        ]
    return pods


def _expand(entry: str) -> Iterator[str]:
    """A range doubles from its start, and has its end too."""
    if ".." not in entry:
        yield entry
        return
    found = re.fullmatch(r"(.*\D)(\d{1,6})\s*\.\.\s*(?:\1)?(\d{1,6})", entry, re.IGNORECASE)
    if not found or int(found[2]) > int(found[3]) or ":" in entry:
        raise SettingError(
            f"{entry!r:.100} is not a range of topologies. A range has one chip, and goes from a "
            "smaller size to a larger one, as in v6e-16..256."
        )
    chip, size, last = found[1], int(found[2]), int(found[3])
    yield f"{chip}{size}"
    while (size := 2 * size) < last:
        if _exists(f"{chip}{size}"):
            yield f"{chip}{size}"
    yield f"{chip}{last}"


def _exists(name: str) -> bool:
    try:
        topology.describe(name)
    except ValueError:
        return False
    return True


def _describe(name: str, slices: int = 1) -> topology.Topology:
    try:
        return topology.describe(name, slices)
    except ValueError as error:
        raise SettingError(str(error)) from None
