"""Parses shard_alike's `dims` into an integer label for each dimension of each leaf."""

import collections
import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any

from pocketpod.compat.ties import Labels

_ANY_NUMBER, _UNTIED = "...", "_"
_NAME = re.compile(r"\.\.\.|\w+")
_LETTER = re.compile(r"\.\.\.|\w")


@dataclasses.dataclass(frozen=True)
class Leaf:
    name: str
    """The name by which error messages refer to the leaf."""
    shape: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.name} has shape {self.shape}"


class Dims:
    def __init__(self, dims: str | Sequence[str] | None, trees: int) -> None:
        self._given = dims
        if dims is None:
            return
        terms = dims.split(",") if isinstance(dims, str) else dims
        if not isinstance(terms, Sequence) or not all(isinstance(term, str) for term in terms):
            raise ValueError(f'dims must be a string such as "i j, j", and is {dims!r}.')
        if len(terms) == trees + 1 and not terms[-1].strip():  # A trailing comma is allowed.
            terms = terms[:-1]
        if len(terms) != trees:
            raise ValueError(
                f"dims={dims!r} has names for {len(terms)} arguments, and there are {trees}. "
                'Separate the arguments by commas, as in "i j, j".'
            )
        if invalid := _NAME.sub("", "".join(terms)).strip():
            raise ValueError(f"dims={dims!r} has {invalid[0]!r}, which is not part of a name.")
        self._terms = [term.strip() for term in terms]

    def label(self, leaves: Sequence[Leaf]) -> Labels:
        """Returns a label for each dimension of corresponding leaves. Equal labels are tied."""
        if self._given is None:
            for leaf in leaves:
                if leaf.shape != leaves[0].shape:
                    raise ValueError(
                        f"{leaves[0]} and {leaf}. To tie single dimensions of arrays whose shapes "
                        'differ, name them, as in dims="i j, j".'
                    )
            return (tuple(range(len(leaves[0].shape))),) * len(leaves)

        names = [*map(self._expand, self._split(leaves), leaves)]
        self._check(names, leaves)
        numbers: dict[Hashable, int] = {}
        return tuple(tuple(numbers.setdefault(name, len(numbers)) for name in own) for own in names)

    def _split(self, leaves: Sequence[Leaf]) -> list[list[str]]:
        """Splits each term into names. "ij, j" has letters as in einsum, unless words fit."""
        words = [_NAME.findall(term) for term in self._terms]
        if any(len(term.split()) > 1 for term in self._terms):
            return words
        are_words = all(map(_fits, words, leaves)) and not any("." in t for t in self._terms)
        return words if are_words else [_LETTER.findall(term) for term in self._terms]

    def _expand(self, names: list[str], leaf: Leaf) -> list[Hashable]:
        where = f"dims={self._given!r}"
        for name, count in collections.Counter(names).items():
            if count > 1 and name != _UNTIED:
                raise ValueError(f"{where} has {name!r} twice for {leaf.name}.")
        if not _fits(names, leaf):
            raise ValueError(f"{leaf}, and {where} names its dimensions {' '.join(names)!r}.")
        expanded: list[Hashable] = []
        for name in names:
            if name == _ANY_NUMBER:  # These count from the right, as in broadcasting.
                expanded += range(len(names) - 1 - len(leaf.shape), 0)
            else:
                expanded.append(object() if name == _UNTIED else name)
        return expanded

    def _check(self, names: Sequence[Sequence[Hashable]], leaves: Sequence[Leaf]) -> None:
        first: dict[Hashable, tuple[Any, Leaf]] = {}
        ranks_vary = any(_ANY_NUMBER in term for term in self._terms)
        counts = collections.Counter(name for own in names for name in own)
        for own, leaf in zip(names, leaves, strict=True):
            for name, length in zip(own, leaf.shape, strict=True):
                expected, other = first.setdefault(name, (length, leaf))
                if length != expected:
                    shown = name if isinstance(name, str) else _ANY_NUMBER
                    raise ValueError(
                        f"{other} and {leaf}, so in dims={self._given!r} the dimension {shown!r} "
                        f"has the lengths {expected} and {length}."
                    )
            is_named = any(isinstance(name, str) for name in own)
            if is_named and not ranks_vary and all(counts[name] == 1 for name in own):
                raise ValueError(
                    f"dims={self._given!r} ties no dimension of {leaf.name} to another argument."
                )


def _fits(names: Sequence[str], leaf: Leaf) -> bool:
    rank = len(leaf.shape)
    return len(names) - 1 <= rank if _ANY_NUMBER in names else len(names) == rank
