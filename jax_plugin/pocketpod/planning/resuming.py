"""Keeps what a later plan in the same folder needs, to go on where this one has stopped."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pocketpod.file_guard import policy
from pocketpod.planning.measurement import Measurement
from pocketpod.report import files

_NAME, _OUTPUTS = "result.json", "runs/outputs.json"


def save(
    folder: Path,
    measurement: Measurement,
    start_ns: int,
    modules: Iterable[str],
    arguments: Iterable[str],
) -> None:
    """Saves the result of a run that began at `start_ns`, unless its code has changed since.

    A file that an argument names, as `--config=base.yml` does, is an input unless it was written.
    """
    code = _stamps(modules)
    if any(modified_ns >= start_ns for modified_ns, _ in code.values()):
        return
    named = _stamps(path for word in arguments for path in (word, word.partition("=")[2]))
    inputs = code | {path: stamp for path, stamp in named.items() if stamp[0] < start_ns}
    files.replace(
        folder / _NAME, json.dumps({"inputs": inputs, "result": dataclasses.asdict(measurement)})
    )


def load(folder: Path) -> Measurement | None:
    """Returns the saved result, or None if there is none or if one of its inputs has changed."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # The run is made again.
        saved = json.loads((folder / _NAME).read_bytes())
        if all(saved["inputs"][path] == it for path, it in _stamps(saved["inputs"]).items()):
            return Measurement(**saved["result"])
    return None


@contextlib.contextmanager
def sharing_outputs(folder: Path, scratch: Path) -> Iterator[None]:
    """Lets the runs in the block overwrite the files that earlier runs of the plan have made.

    To a dry run those are old files. One that has changed since may hold real data, and stays so.
    """
    journal, listing = scratch / "journal", folder / _OUTPUTS
    journal.touch()
    policy.keep_journal(journal)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Nothing more is adopted.
        saved = json.loads(listing.read_bytes())
        for path, stamp in _stamps(saved).items():
            if saved[path] == stamp:
                policy.adopt(path)
    yield
    ours = f"{listing.parent.resolve()}/", f"{scratch.resolve()}/"
    paths = os.fsdecode(journal.read_bytes()).split("\0")
    outputs = (path for path in paths if not path.startswith(ours))
    listing.parent.mkdir(parents=True, exist_ok=True)
    files.replace(listing, json.dumps(_stamps(outputs)))


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    """Returns the time of the last change, and the size, of each path that is a file."""
    return {
        os.path.abspath(path): [(status := os.stat(path)).st_mtime_ns, status.st_size]
        for path in paths
        if os.path.isfile(path)
    }
