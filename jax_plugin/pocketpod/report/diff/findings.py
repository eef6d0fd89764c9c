"""Finds which findings of a run its baseline has too.

A finding's `subject` tells it from others in one run, but holds lines, paths, sizes and names of
functions, which a change may move. So each code has a rule for what makes two findings the same.
One finding of the baseline accepts only one, so a second of its kind is always new.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping

from pocketpod.analysis.findings import Finding
from pocketpod.report.diff import pairing
from pocketpod.report.diff.places import Places
from pocketpod.report.diff.runs import Program, Run

_ARRAY_TYPE = re.compile(r"\b\w+\[[\d,]*\]")
_SOURCE = re.compile(r"(?:(?<= at )/.*?|(?<!\S)\S+):\d+")
_SIZE = re.compile(r"\b\d[\d,.]* (?:[KMGTP]i)?B\b")
_NUMBER = re.compile(r"\b\d+")
_REPLICATED = re.compile(
    r"\S+ ?(?P<name>.*?)(?: of (?P<program>\S+?))?(?:, like \d+ more of that type,)? is replicated"
)
_PADDED = re.compile(r".*? in (?P<program>\S+) \(.*?\] (?P<name>.*), which takes")
_WHOLE_RUN = "The run"
_MAX_TEXT = 1000


@dataclasses.dataclass(frozen=True)
class Findings:
    new: list[Finding]
    accepted: list[Finding]
    gone: list[Finding]


def match(before: Run, after: Run, programs: Mapping[Program, Program], places: Places) -> Findings:
    rules = _Rules(before, after, programs, places)
    old, new = [*dict.fromkeys(before.findings)], [*dict.fromkeys(after.findings)]
    pairs = {each: each for each in set(old) & set(new)}
    pairs |= pairing.best(*pairing.rest(old, new, pairs), rules.gain)
    gone, come = pairing.rest(old, new, pairs)
    accepted = set(pairs.values())
    return Findings(come, [each for each in new if each in accepted], gone)


class _Rules:
    def __init__(
        self, before: Run, after: Run, programs: Mapping[Program, Program], places: Places
    ) -> None:
        self._places = places
        self._names = [{each.name for each in run.programs} for run in (before, after)]
        was, now = _splits(before), _splits(after)
        # The types of the arrays that were sharded and are replicated, and the other way round.
        self._unsharded = {key[-1] for key in was.keys() & now if was[key] and not now[key]}
        self._sharded = {key[-1] for key in was.keys() & now if now[key] and not was[key]}
        self._pairs = collections.defaultdict(list)
        for old, new in programs.items():
            self._pairs[old.name, new.name].append((old, new))
        self._by_code: dict[str, Callable[[Finding, Finding], bool]] = {
            "large-reshard": self._reshard,
            "memory-tight": self._tight_memory,
            "multi-host-read": self._array_at_line,
            "not-donated": self._donation,
            "padding": self._array,
            "recompile": self._recompile,
            "replicated-array": self._replication,
            "slow-link": lambda old, new: self._is_same_program(old.subject, new.subject),
            "vmem-tight": self._kernel,
        }

    def gain(self, old: Finding, new: Finding) -> float:
        """Returns 0 for different findings, and more the surer it is that they are the same."""
        if old.code != new.code or not self._by_code.get(old.code, self._wording)(old, new):
            return 0
        return (
            1
            + self._is_same_line(old, new)
            + (_without_lines(old.subject) == _without_lines(new.subject))
            + (_without_lines(old.message) == _without_lines(new.message))
            + pairing.closeness(old.bytes, new.bytes) / 2
        )

    def _tight_memory(self, old: Finding, new: Finding) -> bool:
        is_of_run = _WHOLE_RUN in (old.subject, new.subject)
        return is_of_run or self._is_same_program(old.subject, new.subject)

    def _donation(self, old: Finding, new: Finding) -> bool:
        """The subject is as in "state of jit_step". The argument may have been renamed."""
        (a, _, f), (b, _, g) = (each.subject.partition(" of ") for each in (old, new))
        if a == b:
            return self._is_same_program(f, g)
        return any(
            a in _arguments(p) - _arguments(q) and b in _arguments(q) - _arguments(p)
            for p, q in self._pairs.get((f, g), ())
        )

    def _replication(self, old: Finding, new: Finding) -> bool:
        """The finding stands for all replicated arrays of a type, so the buffers must tell."""
        is_mended, is_fresh = old.subject in self._sharded, new.subject in self._unsharded
        if old.subject == new.subject:
            return not (is_mended and is_fresh)
        return not (is_mended or is_fresh) and self._array(old, new)

    def _array(self, old: Finding, new: Finding) -> bool:
        """The subject is the array's type. If that has changed, its name or its line must tell."""
        if old.subject == new.subject:
            return True
        (a, f), (b, g) = _array_in(old), _array_in(new)
        if f and g and not self._is_same_program(f, g):
            return False
        if a and b and a.rpartition("/")[2] != b.rpartition("/")[2]:
            return False
        # A temporary has the name of its op, such as "jit(step)/mul", which many others share.
        is_named = bool(a and b and "/" not in a)
        return is_named or (_is_resized(old.subject, new.subject) and self._is_same_line(old, new))

    def _reshard(self, old: Finding, new: Finding) -> bool:
        programs = (each.message.partition(" gathers ")[0] for each in (old, new))
        return self._is_same_program(*programs) and self._array_at_line(old, new)

    def _array_at_line(self, old: Finding, new: Finding) -> bool:
        """The subject is the line. The less sure that is, the more of the type must be equal."""
        a, b = ("".join(_ARRAY_TYPE.findall(each.message[:_MAX_TEXT])[:1]) for each in (old, new))
        if a == b:
            return self._is_same_file(old, new)
        if _is_resized(a, b):
            return self._places.may_be_same_line(old.source, new.source)
        return self._is_same_line(old, new)

    def _recompile(self, old: Finding, new: Finding) -> bool:
        """The subject is as in "step at train.py:41"."""
        f, g = (_program_name(each.subject.partition(" at ")[0]) for each in (old, new))
        if f == g:
            return self._is_same_file(old, new)
        is_renamed = f not in self._names[1] and g not in self._names[0]
        return is_renamed and self._is_same_file(old, new)

    def _kernel(self, old: Finding, new: Finding) -> bool:
        """The subject is the kernel's name and its line."""
        a, b = (each.subject.removesuffix(each.source) for each in (old, new))
        return a == b or self._is_same_line(old, new)

    def _wording(self, old: Finding, new: Finding) -> bool:
        """The subject is a sentence, which may have lines and sizes in it."""
        a, b = (
            _NUMBER.sub("", _SIZE.sub("", _without_lines(each.subject.removesuffix(each.source))))
            for each in (old, new)
        )
        return a == b and self._is_same_file(old, new)

    def _is_same_program(self, before: str, after: str) -> bool:
        return before == after or (before, after) in self._pairs

    def _is_same_file(self, old: Finding, new: Finding) -> bool:
        return self._places.is_same_file(old.source, new.source)

    def _is_same_line(self, old: Finding, new: Finding) -> bool:
        return self._places.is_same_line(old.source, new.source)


def _without_lines(text: str) -> str:
    return _SOURCE.sub("", text[:_MAX_TEXT])


def _is_resized(a: str, b: str) -> bool:
    """Returns whether two types, such as "f32[8,128]", have the same dtype and rank."""
    return _NUMBER.sub("", a) == _NUMBER.sub("", b)


def _program_name(function: str) -> str:
    """Returns the name that JAX gives to a function's programs, as "jit__lambda" for "<lambda>"."""
    return re.sub(r"[^\w.-]", "_", f"jit_{function}").rstrip("_")


def _arguments(program: Program) -> set[str]:
    return {re.split(r"[.\[]", name)[0] for name in program.arguments}


def _splits(run: Run) -> dict[tuple[str, ...], bool]:
    """Returns whether an array is always sharded, by its program's name, its own and its type."""
    found: dict[tuple[str, ...], bool] = {}
    for program in run.programs:
        for array, is_split in program.splits.items():
            key = program.name, *array
            found[key] = is_split and found.get(key, True)
    return found


def _array_in(finding: Finding) -> tuple[str, str]:
    """Returns the names of a finding's array and of its program. Each may be empty."""
    pattern = _PADDED if finding.code == "padding" else _REPLICATED
    named = pattern.match(finding.message[:_MAX_TEXT])
    return (named["name"], named["program"] or "") if named else ("", "")
