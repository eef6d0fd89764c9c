"""Names the folder of each run within a plan's folder."""

import hashlib
import re
from pathlib import PurePath

from pocketpod.planning.space import Point

RUNS = "candidates"
_MAX_NAME_LENGTH = 80


def of_combination(point: Point, identity: str) -> PurePath:
    """Returns a name that can be read, and that differs for each `identity`."""
    words = re.sub(r"[^A-Za-z0-9_.=]+", "-", point.label)[:_MAX_NAME_LENGTH].strip("-")
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:12]
    return PurePath(RUNS, f"{words}-{digest}")


def of_run(combination: PurePath, value: int, searched: str | None) -> PurePath:
    """A search keeps a folder for each value that it tries."""
    return combination / str(value) if searched else combination
