"""Defines the result of a plan, and the forms in which it is shown and stored."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from pocketpod.config import SettingError
from pocketpod.planning import chart, folders, table
from pocketpod.planning.candidate import Candidate
from pocketpod.planning.ranking import Ranking
from pocketpod.report import files

VERSION = 1
PAGE, _DATA = "plan.html", "plan.json"


class Plan(Sequence[Candidate]):
    """The candidates of `pocketpod.plan`, the best first.

    It prints as a table, and shows as one in a notebook.

    Example:
        result = pocketpod.plan(build, topologies="v6e-16..256", vary={"tp": [1, 4]})
        print(result.best.topology, result.best.values, result.best.expected_seconds)
        frame = pandas.json_normalize(result.to_dict()["candidates"])
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    @property
    def candidates(self) -> Sequence[Candidate]:
        """The candidates that fit, the fastest first, then the too big, then the failed ones."""
        return self._ranking.candidates

    @property
    def best(self) -> Candidate | None:
        """The candidate that does the most work a second, or None if none fits."""
        return next((each for each in self.candidates if each.outcome == "fits"), None)

    @property
    def unfinished(self) -> int:
        """The number of candidates that are missing, because the plan was interrupted."""
        return self._ranking.unfinished

    def to_dict(self) -> dict[str, Any]:
        """Returns the plan as plain data, as `pocketpod plan --json` prints it."""
        return {
            "version": VERSION,
            "work": self._ranking.work,
            "largest": self._ranking.searched,
            "unfinished": self.unfinished,
            "notes": [*self._ranking.notes],
            "candidates": [each.to_dict() for each in self.candidates],
        }

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[index]

    def __len__(self) -> int:
        return len(self.candidates)

    def __repr__(self) -> str:
        return table.as_lines(self._ranking)

    def _repr_html_(self) -> str:
        return _render("plan_body.html", self._ranking, has_links=False)


def prepare_folder(folder: Path) -> None:
    """Makes the folder. Raises SettingError if it cannot, or if a file in it would be lost."""
    try:
        for path, is_ours in ((folder / _DATA, _is_plan), (folder / PAGE, files.is_page)):
            if path.exists() and (content := path.read_bytes()) and not is_ours(content):
                raise FileExistsError(
                    f"{path} is there already, and is not pocketpod's. Move it away, or give the "
                    "plan another folder."
                )
        (folder / folders.RUNS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"The plan cannot be written: {error}") from None


def write(ranking: Ranking, folder: Path) -> bool:
    """Writes the plan's data and its page, or says why it cannot and returns False."""
    try:
        files.replace(folder / _DATA, json.dumps(Plan(ranking).to_dict()) + "\n")
        files.replace(folder / PAGE, _render("plan.html", ranking, has_links=True))
    except OSError as error:
        print(f"pocketpod: the plan could not be written: {error}", file=sys.stderr)
        return False
    return True


def _render(template: str, ranking: Ranking, *, has_links: bool) -> str:
    from pocketpod.report import page  # Jinja2 is slow to import.

    laid_out = table.of(ranking)
    plot = chart.of(laid_out.rows)
    return page.render(template, ranking=ranking, table=laid_out, plot=plot, has_links=has_links)


def _is_plan(content: bytes) -> bool:
    try:
        return bool(json.loads(content).keys() >= {"version", "candidates", "unfinished"})
    except (AttributeError, RecursionError, ValueError):
        return False
