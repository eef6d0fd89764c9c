"""Writes the metadata that an installer would, so that programs under Bazel see the entry point.

Usage: write_dist_info.py PYPROJECT METADATA ENTRY_POINTS
"""

import configparser
import sys
import tomllib
from pathlib import Path


def main(pyproject: Path, metadata: Path, entry_points: Path) -> None:
    project = tomllib.loads(pyproject.read_text())["project"]
    metadata.write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    groups = configparser.ConfigParser()
    groups.read_dict(project["entry-points"])
    with entry_points.open("w") as file:
        groups.write(file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
