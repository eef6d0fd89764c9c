"""Carries out a plan for a script, from its first run to its table."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pocketpod.analysis import text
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
            folder, searched = self.report or scratch, self.space.searched
            environment = _with_bytecode_cache(self.environment, scratch)
            script = Script(self.words, self.flags, environment, self.step_name, searched, folder)
            sweep = Sweep(self.space, self.space.points(), script.known)
            with resuming.sharing_outputs(folder, scratch), self._display(sweep) as show:
                stop_signal = Pool(sweep, script, self.jobs, self.time_limit).run(parent_pipe, show)
        ranking = dataclasses.replace(self.ranker, command=script.command).rank(sweep)
        self._publish(ranking)
        return -stop_signal if stop_signal else 0 if result.Plan(ranking).best else 1

    def _display(self, sweep: Sweep) -> contextlib.AbstractContextManager[progress.Progress]:
        if self.is_quiet:
            return contextlib.nullcontext(progress.hidden)
        if sweep.reused_runs:
            runs = text.counted(sweep.reused_runs, "run")
            print(f"pocketpod: Resuming, with {runs} from the report.", file=sys.stderr)
        return progress.shown(sweep, progress.as_log(sweep))

    def _publish(self, ranking: Ranking) -> None:
        page = None
        if self.report:
            result.write(ranking, self.report)
            page = str(self.report / result.PAGE)
        else:  # The runs' reports have gone with the scratch folder.
            candidates = [dataclasses.replace(each, report=None) for each in ranking.candidates]
            ranking = dataclasses.replace(ranking, candidates=candidates)
        data = result.Plan(ranking).to_dict()
        print(json.dumps(data) if self.as_json else table.as_lines(ranking, page), flush=True)


def _with_bytecode_cache(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Where Python may leave no bytecode, as in many containers, the runs share it in `scratch`.

    Otherwise each would compile every module again, which can take longer than all else it does.
    """
    variables = {**environment}
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):
        variables["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return variables
