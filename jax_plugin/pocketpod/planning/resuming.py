"""Keeps what a later plan in the same folder needs, to go on where this one has stopped."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from pocketpod.analysis import sources
from pocketpod.file_guard import policy
from pocketpod.planning import folders
from pocketpod.planning.measurement import Measurement
from pocketpod.report import files
from pocketpod.report.step.inputs import Stamp, stamp_of

_NAME, _OUTPUTS = "result.json", ".pocketpod-outputs.json"


def save(
    folder: Path,
    measurement: Measurement,
    start_ns: int,
    modules: Iterable[str],
    arguments: Iterable[str],
    opened: Mapping[str, Stamp],
) -> None:
    """Saves the result of a run that began at `start_ns`, unless its code has changed since.

    Each file that Python has `opened` or has missed is an input, unless the run has made it. So is
    one that an argument names, as `--config=base.yml` does, since a shell may read that.
    """
    code = _stamps(modules)
    if not code or any(modified_ns >= start_ns for modified_ns, _ in code.values()):
        return
    named = _stamps(path for word in arguments for path in (word, word.partition("=")[2]))
    inputs: dict[str, Stamp] = {
        path: stamp
        for path, stamp in (named | dict(opened)).items()
        if (stamp is None or stamp[0] < start_ns) and not path.startswith(f"{folder}{os.sep}")
        if path in named or not sources.is_installed(path)
    }
    inputs |= code
    files.replace(
        folder / _NAME, json.dumps({"inputs": inputs, "result": dataclasses.asdict(measurement)})
    )


def load(folder: Path) -> Measurement | None:
    """Returns the saved result, or None if there is none or if one of its inputs has changed."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # The run is made again.
        saved = json.loads((folder / _NAME).read_bytes())
        if all(stamp_of(path) == stamp for path, stamp in saved["inputs"].items()):
            return Measurement(**saved["result"])
    return None


class Outputs:
    """Lets the runs overwrite the files that earlier runs of the plan have made.

    To a dry run those are old files. One that has changed since may hold real data, and stays so.
    """

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._journal, self._listing = scratch / "journal", folder / folders.RUNS / _OUTPUTS
        self._ours = f"{self._listing.parent.resolve()}/", f"{scratch.resolve()}/"
        self._journal.touch()
        policy.keep_journal(self._journal)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Nothing is adopted.
            saved = json.loads(self._listing.read_bytes())
            for path, stamp in _stamps(saved).items():
                if saved[path] == stamp:
                    policy.adopt(path)

    def paths(self) -> list[str]:
        """Returns the files that the runs have made and left, other than the plan's own."""
        paths = os.fsdecode(self._journal.read_bytes()).split("\0")
        return [*_stamps(path for path in paths if not path.startswith(self._ours))]

    def save(self) -> None:
        files.replace(self._listing, json.dumps(_stamps(self.paths())))


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    """Returns the stamp of each path that is a file."""
    return {os.path.abspath(path): stamp for path in paths if (stamp := stamp_of(path))}
