"""Carries out a plan for a script, from its first run to its table."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pocketpod.analysis import text
from pocketpod.launch import ending
from pocketpod.planning import progress, result, resuming, table
from pocketpod.planning.pool import Pool
from pocketpod.planning.ranking import Ranker, Ranking
from pocketpod.planning.script import Script
from pocketpod.planning.space import Space
from pocketpod.planning.sweep import Sweep


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments of `pocketpod plan`. `Script` describes those that it shares."""

    space: Space
    ranker: Ranker
    words: Sequence[str]
    flags: Sequence[str]
    environment: Mapping[str, str]
    step_name: str | None
    report: Path | None
    jobs: int
    time_limit: float
    as_json: bool
    is_quiet: bool

    def carry_out(self, parent_pipe: int) -> int:
        """Runs under `process_tree.supervise`. Returns an exit code, or minus a signal."""
        with tempfile.TemporaryDirectory(prefix="pocketpod-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            script = self._script(scratch)
            sweep = Sweep(self.space, self.space.points(), script.known)
            outputs = resuming.Outputs(script.folder, scratch)
            with self._display(sweep) as show:
                code = _run(Pool(sweep, script, self.jobs), parent_pipe, show)
            advice = "" if self.step_name else "To take another, pass --step."
            ranker = dataclasses.replace(self.ranker, command=script.command, step_advice=advice)
            ranking = self._for_the_user(ranker.rank(sweep), outputs.paths())
            is_written = not self.report or _write(ranking, outputs, self.report)
        plan = result.Plan(ranking)
        page = str(self.report / result.PAGE) if self.report and is_written else None
        print(json.dumps(plan.to_dict()) if self.as_json else table.as_lines(ranking, page))
        sys.stdout.flush()
        return code or int(not (plan.best and is_written))

    def _script(self, scratch: Path) -> Script:
        return Script(
            self.words,
            self.flags,
            _with_bytecode_cache(self.environment, scratch),
            self.step_name,
            self.time_limit,
            self.space.searched,
            self.report or scratch,
        )

    def _display(self, sweep: Sweep) -> contextlib.AbstractContextManager[progress.Progress]:
        if self.is_quiet:
            return contextlib.nullcontext(progress.hidden)
        if sweep.reused_runs:
            runs = text.counted(sweep.reused_runs, "run")
            print(f"pocketpod: Resuming, with {runs} from the report.", file=sys.stderr)
        return progress.shown(sweep, progress.as_log(sweep))

    def _for_the_user(self, ranking: Ranking, outputs: Sequence[str]) -> Ranking:
        """Adds a note on the files that the runs have left, and drops links to scratch files."""
        notes, candidates = [*ranking.notes], ranking.candidates
        if result.Plan(ranking).best:
            here, paths = Path.cwd(), (Path(it) for it in outputs if not it.endswith(".pyc"))
            if left := sorted(it.relative_to(here) for it in paths if it.is_relative_to(here)):
                more = f" and {text.counted(len(left) - 1, 'more file')}" * bool(left[1:])
                notes.append(
                    f"The runs have written {left[0]}{more}. Another dry run, such as the "
                    "winner's, overwrites no file without --dry-overwrite."
                )
        if not self.report:
            candidates = [dataclasses.replace(each, report=None) for each in candidates]
        return dataclasses.replace(ranking, notes=notes, candidates=candidates)


def _run(pool: Pool, parent_pipe: int, show: progress.Progress) -> int:
    """Returns 0 if all runs are done, minus the signal that has stopped them, or else 1."""
    try:
        return -(pool.run(parent_pipe, show) or 0)
    except OSError as error:
        ending.log(f"the plan cannot go on: {error}")
        return 1


def _write(ranking: Ranking, outputs: resuming.Outputs, folder: Path) -> bool:
    with contextlib.suppress(OSError):  # A disk that is full also fails the page, which says so.
        outputs.save()
    return result.write(ranking, folder)


def _with_bytecode_cache(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Where Python may leave no bytecode, as in many containers, the runs share it in `scratch`.

    Otherwise each would compile every module again, which can take longer than all else it does.
    """
    variables = {**environment}
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):
        variables["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return variables
