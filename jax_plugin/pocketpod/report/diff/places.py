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
        if not self.is_same_file(before, after):
            return False
        old, new = place_of(before), place_of(after)
        moves = self._moves[old.file, new.file]
        above = max((line for line in moves if line <= old.line), default=None)
        below = min((line for line in moves if line >= old.line), default=None)
        # The top of a file stays where it is. Below the last known line, little is known.
        first = 0 if above is None else moves[above]
        last = first if below is None else moves[below]
        return min(first, last) <= new.line - old.line <= max(first, last)


def _files_of(run: Run) -> Iterator[str]:
    sources = {each.source for each in run.programs} | {each.source for each in run.findings}
    sources.update(line.source for program in run.programs for line in program.lines)
    return (place_of(source).file for source in sources if source)


def _shared_ending(a: str, b: str) -> float:
    """Returns the number of parts at the end of two paths that are equal."""
    parts = zip(reversed(a.split("/")), reversed(b.split("/")), strict=False)
    return sum(itertools.takewhile(bool, (x == y for x, y in parts)))
