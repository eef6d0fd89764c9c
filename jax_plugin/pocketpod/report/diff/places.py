"""Recognizes a file in another checkout, and a line after the code above it has changed."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pocketpod.report.diff import pairing
from pocketpod.report.diff.runs import Run


class Place(NamedTuple):
    file: str
    line: int


@functools.lru_cache(1 << 12)
def place_of(source: str) -> Place:
    """Splits "train.py:41". A source without a line has the line 0."""
    file, _, line = source.rpartition(":")
    return Place(file, int(line)) if re.fullmatch("[0-9]{1,9}", line) else Place(source, 0)


class Places:
    """Knows which files of two runs are the same, and how far some of their lines have moved."""

    def __init__(self, before: Run, after: Run) -> None:
        old, new = (sorted({*_files_of(run)}) for run in (before, after))
        self._files: dict[str, str] = {}
        named = collections.defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
        for side, files in enumerate((old, new)):
            for file in files:
                named[os.path.basename(file)][side].append(file)
        for files_of_one_name in named.values():
            self._files |= pairing.best(*files_of_one_name, _shared_ending)
        self._gone, self._come = map(set, pairing.rest(old, new, self._files))
        self._moves: dict[tuple[str, str], dict[int, int]] = collections.defaultdict(dict)

    def is_same_file(self, before: str, after: str) -> bool:
        """Returns whether two sources are in one file, or in one that may have been renamed."""
        old, new = place_of(before).file, place_of(after).file
        return (
            old == new or self._files.get(old) == new or (old in self._gone and new in self._come)
        )

    def learn(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Takes note of sources that are known to be the same line."""
        for before, after in pairs:
            old, new = place_of(before), place_of(after)
            if old.line and new.line:
                self._moves[old.file, new.file].setdefault(old.line, new.line - old.line)

    def is_same_line(self, before: str, after: str) -> bool:
        """Returns whether a line has moved as one of the known lines around it, or in between."""
        move, above, below = self._moves_around(before, after)
        bounds = above, above if below is None else below
        return self.is_same_file(before, after) and min(bounds) <= move <= max(bounds)

    def may_be_same_line(self, before: str, after: str) -> bool:
        """Like `is_same_line`, but a line below the last known one may have moved by any amount."""
        is_last = self._moves_around(before, after)[2] is None
        return self.is_same_file(before, after) if is_last else self.is_same_line(before, after)

    def _moves_around(self, before: str, after: str) -> tuple[int, int, int | None]:
        """Returns the move from `before` to `after`, and those of the known lines around it."""
        old, new = place_of(before), place_of(after)
        moves = {0: 0} | self._moves[old.file, new.file]  # The top of a file stays where it is.
        above = max(line for line in moves if line <= old.line)
        below = min((line for line in moves if line >= old.line), default=-1)
        return new.line - old.line, moves[above], moves.get(below)


def _files_of(run: Run) -> Iterator[str]:
    sources = {each.source for each in run.programs} | {each.source for each in run.findings}
    sources.update(line.source for program in run.programs for line in program.lines)
    return (place_of(source).file for source in sources if source)


def _shared_ending(a: str, b: str) -> float:
    """Returns the number of parts at the end of two paths that are equal."""
    parts = zip(reversed(a.split("/")), reversed(b.split("/")), strict=False)
    return sum(itertools.takewhile(bool, (x == y for x, y in parts)))
