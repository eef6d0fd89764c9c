"""Reads what a step gets done, and what a chip costs."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Self

from pocketpod import topology
from pocketpod.config import SettingError
from pocketpod.planning.space import Point, Space

_POD_SIZES = ("devices", "chips", "slices")


@dataclasses.dataclass(frozen=True)
class Work:
    """The work of one step, as a product of numbers and names."""

    factors: Sequence[tuple[float | str, int]]
    """Each number or name, and its exponent, which is -1 for a divisor."""

    @classmethod
    def parse(cls, given: str | float, space: Space) -> Self:
        """Reads a product such as "batch*devices*8192", or raises SettingError."""
        signs_and_words = re.split(r"([*/×]| x )", f"*{given}")[1:]
        factors: list[tuple[float | str, int]] = []
        for sign, word in zip(signs_and_words[::2], signs_and_words[1::2], strict=True):
            name = word.strip().removeprefix("{").removesuffix("}")
            factor = name if name in (*space.names, *_POD_SIZES) else _positive(name)
            if factor is None:
                raise SettingError(
                    f"The work {str(given)!r:.100} has the factor {name!r:.100}. It is a product "
                    f"of numbers above zero and of {', '.join([*space.names, *_POD_SIZES])}."
                )
            values = space.searched_values[:1] if name == space.searched else space.varied.get(name)
            for value in values or ():
                if _positive(value) is None:
                    raise SettingError(
                        f"The work counts {name}, whose value {value!r:.100} is no number above "
                        "zero."
                    )
            factors.append((factor, -1 if sign == "/" else 1))
        return cls(factors)

    def counts(self, name: str) -> bool:
        return any(factor == name for factor, _ in self.factors)

    def of(self, point: Point) -> float:
        names = point.names
        return math.prod(
            float(str(names[factor]) if isinstance(factor, str) else factor) ** exponent
            for factor, exponent in self.factors
        )


def parse_prices(given: str | float | Mapping[str, float], space: Space) -> dict[str, float]:
    """Returns the price of a chip-hour by the chip's name, from text such as "v5e=1.2,v6e=2.7".

    A price without a name is that of every chip. Raises SettingError if a pod's chip has none.
    """
    chips = dict.fromkeys(pod.chip for pod in space.pods)
    entries: Sequence[tuple[str, object]]
    if isinstance(given, Mapping):
        entries = [*given.items()]
    else:
        entries = [each.rpartition("=")[::2] for each in str(given).split(",") if each.strip()]
    prices: dict[str, float] = {}
    for name, typed in entries:
        price = _positive(str(typed).strip("$€£ "))
        if price is None or (not name and len(entries) > 1):
            raise SettingError(
                f"The price {given!r:.100} is not valid. It takes what a chip costs for an hour, "
                "as in v5e=1.2,v6e=2.7, with a decimal point."
            )
        prices |= dict.fromkeys([_chip(name)] if name else chips, price)
    if missing := [chip for chip in chips if chip not in prices]:
        raise SettingError(
            f"There is no price for {' or '.join(missing)}, so costs would not compare."
        )
    return prices


def _chip(name: str) -> str:
    try:
        return topology.describe(f"{name}:2x2x1").chip.name
    except ValueError:
        known = ", ".join(chip.name for chip in topology.chips())
        raise SettingError(
            f"A price is for one of the chips {known}, and {name.strip()!r:.100} is none."
        ) from None


def _positive(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 1e-30 < number < 1e30 else None
