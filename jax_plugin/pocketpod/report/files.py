"""Puts reports, and hosts' parts of them, on disk. No file is ever seen half-written."""

import contextlib
import fcntl
import json
import os
import secrets
from pathlib import Path

from pocketpod.report import document
from pocketpod.report.document import Document

_PARTS = ".report-of-host-*.json"


def write(report: Document, folder: Path) -> None:
    from pocketpod.report import page

    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / "report.json", json.dumps(report) + "\n")
    _replace(folder / "report.html", page.run(report))


def write_part(part: Document, folder: Path, /, **labels: object) -> None:
    (host,) = part["reported_by"]
    _replace(folder / _PARTS.replace("*", str(host)), json.dumps({"part": part, **labels}))


def read_parts(folder: Path) -> list[Document]:
    """Each as `part`, beside its labels."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(_PARTS))]


def remove_parts(folder: Path) -> None:
    for path in folder.glob(_PARTS):
        path.unlink(missing_ok=True)


def contribute(part: Document, folder: Path, job: str) -> None:
    """For a job that has no launcher of ours: each host merges what is there by now."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        write_part(part, folder, job=job)
        parts = [each["part"] for each in read_parts(folder) if each["job"] == job]
        write(document.merge(parts), folder)
        if sum(each["outcome"] != "unfinished" for each in parts) == part["processes"]:
            remove_parts(folder)
    finally:
        os.close(lock)


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
