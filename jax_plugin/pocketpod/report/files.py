"""Writes reports, and hosts' parts of them, atomically, so no file is ever seen half-written."""

import contextlib
import fcntl
import json
import os
import secrets
from pathlib import Path

from pocketpod import file_guard
from pocketpod.report import document
from pocketpod.report.document import Document

_PARTS, _EXIT_CODE = ".report-of-host-*.json", ".exit"
_KEYS_OF_ALL_VERSIONS = {"version", "topology", "programs", "findings", "peak_hbm_bytes"}
_HEAD_BYTES = 1 << 16


def check(folder: Path) -> None:
    """Raises FileExistsError if a report would overwrite a file that pocketpod did not write."""
    for name, is_ours in (("report.json", _holds_report), ("report.html", _holds_page)):
        path = folder / name
        if path.exists() and not (path.is_file() and is_ours(path)):
            raise FileExistsError(
                f"{path} is there already, and is not pocketpod's. Move it away, or give the "
                "report another folder."
            )


def write(report: Document, folder: Path) -> None:
    from pocketpod.report import page

    check(folder)
    folder.mkdir(parents=True, exist_ok=True)
    replace(folder / "report.json", json.dumps(report) + "\n")
    replace(folder / "report.html", page.run(report))


def write_part(part: Document, folder: Path, name: str, /, **labels: object) -> None:
    replace(folder / _PARTS.replace("*", name), json.dumps({"part": part, **labels}))


def read_parts(folder: Path) -> list[Document]:
    """Returns a dict for each part in `folder`, with its labels and the part itself as "part"."""
    parts = []
    for path in sorted(folder.glob(_PARTS)):
        parts.append(each := json.loads(path.read_text()))
        if (code := path.with_suffix(_EXIT_CODE)).exists():
            error = each["part"]["error"] or f"exited with code {code.read_text()}"
            each["part"] |= {"outcome": "failed", "error": error}
    return parts


def exit_code_file(folder: Path, name: str) -> Path:
    """Returns where a process leaves an exit code other than zero, which fails its part."""
    return (folder / _PARTS.replace("*", name)).with_suffix(_EXIT_CODE)


@file_guard.suspended()
def remove_parts(folder: Path) -> None:
    for path in folder.glob(_PARTS):
        path.unlink(missing_ok=True)


def contribute(part: Document, folder: Path, job: str) -> None:
    """Writes a host's part and merges all parts so far, for a job without pocketpod's launcher."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        write_part(part, folder, str(*part["reported_by"]), job=job)
        parts = [each["part"] for each in read_parts(folder) if each["job"] == job]
        write(document.merge(parts), folder)
        if sum(each["outcome"] != "unfinished" for each in parts) == part["processes"]:
            remove_parts(folder)
    finally:
        os.close(lock)


def is_report(data: object) -> bool:
    """Returns whether parsed JSON has the keys of a report."""
    return isinstance(data, dict) and data.keys() >= _KEYS_OF_ALL_VERSIONS


def is_page(content: bytes) -> bool:
    """Returns whether a file that starts with `content` is one of pocketpod's HTML pages."""
    return b" - pocketpod</title>" in content[:_HEAD_BYTES]


def _holds_report(path: Path) -> bool:
    try:
        return is_report(json.loads(path.read_bytes()))
    except (RecursionError, ValueError):
        return False


def _holds_page(path: Path) -> bool:
    with path.open("rb") as page:
        return is_page(page.read(_HEAD_BYTES))


@file_guard.suspended()
def replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
