"""Shows how far a plan has come."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Protocol

from pocketpod.analysis import text
from pocketpod.planning.sweep import Sweep, Trial


class Progress(Protocol):
    def __call__(self, running: Sequence[Trial], ended: Trial | None = None) -> None: ...


def hidden(running: Sequence[Trial], ended: Trial | None = None) -> None:
    """Shows nothing."""


def as_log(sweep: Sweep) -> Progress:
    """Returns a display that prints a line for each run, for where there is no terminal."""

    def show(running: Sequence[Trial], ended: Trial | None = None) -> None:
        if ended:
            outcome = ended.combination.search.tried[ended.value].outcome
            line = f"[{sweep.done}/{len(sweep.combinations)}] {ended.point.label}: {outcome}"
            print(f"pocketpod: {text.printable(line)}", file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def shown(sweep: Sweep, otherwise: Progress = hidden) -> Iterator[Progress]:
    """Shows a progress bar on a terminal, and erases it at the end."""
    from rich import console, progress, table

    terminal = console.Console(stderr=True)
    if not terminal.is_terminal or terminal.is_dumb_terminal:
        yield otherwise
        return
    one_line = table.Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with progress.Progress(
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=one_line),
        console=terminal,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        expand=True,
    ) as bar:
        task = bar.add_task("", total=len(sweep.combinations))

        def show(running: Sequence[Trial], ended: Trial | None = None) -> None:
            labels = text.printable(", ".join(each.point.label for each in running))
            bar.update(task, completed=sweep.done, description=labels, refresh=True)

        yield show
