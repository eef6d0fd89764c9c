"""Follows the calls of a candidate's process, and ends it once it has shown its step."""

import atexit
import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence

from pocketpod.analysis.device_module import ArraySpec
from pocketpod.analysis.estimate import Estimate
from pocketpod.compat.observation import CompileEvent
from pocketpod.report.document import Document
from pocketpod.report.step import loops, observations
from pocketpod.report.step.loops import Loops, Program, Step

# A loop that waits for its data may take too long to reach the number of calls that is wanted.
_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 5, 60
_IDLE_CPU_SECONDS = 0.1


class StepWatcher:
    def __init__(
        self, request: observations.Request, program_data: Callable[[int], Document | None]
    ) -> None:
        """`program_data` returns the report's data of the program with an index in RunStats."""
        self._request, self._program_data = request, program_data
        self._lock = threading.RLock()
        self._programs: dict[int, Program] = {}
        self._loops = Loops()
        self._repeating_since: float | None = None
        """When a program was first repeated, after the last new one had appeared."""
        self._idle_watch = threading.Thread(target=self._stop_once_idle, daemon=True)
        # Python forgets the script's own file before it runs the exit handlers.
        request.note(modules=[*observations.module_files()])
        atexit.register(self._note_end)

    def watches(
        self, stats_index: int, estimate: Estimate, ids: Sequence[int], request: CompileEvent | None
    ) -> bool:
        """Takes note of a new program for the devices `ids`. Returns whether it wants its calls."""
        if (data := self._program_data(stats_index)) is None:
            return False
        is_jaxs = bool(request and not (request.defined_at or request.is_pmap))
        is_eager, view = is_jaxs and not self._is_named(data), estimate.view
        kind = (*ids,), *((it.shape.element_type, len(it.global_dims)) for it in view.parameters)
        program = Program(data, _types(view.parameters), _types(view.results), kind, is_eager)
        self._programs.setdefault(stats_index, program)
        if not is_eager:
            self._repeating_since = None
        return True

    def note_call(self, stats_index: int, array_bytes: int, wait: Callable[[], None]) -> None:
        with self._lock:
            program = self._programs[stats_index]
            is_repeat = self._loops.add_call(program, array_bytes)
            if program.is_eager:
                return
            calls = self._loops.calls[program]
            if calls == 1:
                self._repeating_since = None
            if not self._request.step_name:
                is_sure = calls >= self._loops.calls_to_be_sure(program)
                is_last = is_repeat and (is_sure or self._is_out_of_patience())
                # A script that ends by os._exit leaves only what is noted along the way.
                step = self._loops.step() if is_last or calls.bit_count() == 1 else None
            elif calls > 1 and self._is_named(program.data):
                is_last, step = True, self._loops.step_of(program, {program: 1})
            else:
                # Training has gone on for long without the named step, which may be misspelt.
                is_training = is_repeat and program.is_training
                is_last, step = is_training and self._waited() > _LONG_PATIENCE_SECONDS, None
            if step:
                self._note_step(step)
        if is_repeat or is_last:
            wait()  # A step with small arrays is really computed, and its calls must not pile up.
        if is_last:
            self._stop()
        elif is_repeat and program.state_bytes and loops.matrix_seconds(program.data):
            with self._lock:
                if self._idle_watch.ident is None and not self._request.step_name:
                    self._idle_watch.start()

    def note_refusal(self, needed_bytes: int) -> None:
        self._request.note(needed_bytes=needed_bytes)

    def _is_named(self, data: Document) -> bool:
        name = self._request.step_name
        return name is not None and loops.is_named(data, name)

    def _waited(self) -> float:
        self._repeating_since = self._repeating_since or time.monotonic()
        return time.monotonic() - self._repeating_since

    def _is_out_of_patience(self) -> bool:
        waited = self._waited()
        if waited <= _PATIENCE_SECONDS or not (step := self._loops.step()):
            return False
        is_evaluation = all(each.is_evaluation for each in step.calls if not each.is_eager)
        return waited > _LONG_PATIENCE_SECONDS or not is_evaluation

    def _stop_once_idle(self) -> None:
        """Ends a run that has trained and then does nothing, so that no call will end it."""
        is_busy = True
        while is_busy:
            before = time.process_time()
            time.sleep(_PATIENCE_SECONDS)
            is_busy = time.process_time() - before > _IDLE_CPU_SECONDS
        if hasattr(sys, "last_value"):
            return  # The script has raised, and Python is waiting for its other threads.
        with self._lock:
            if step := self._loops.step():
                self._note_step(step)
        self._stop()

    def _note_step(self, step: Step) -> None:
        self._request.note(
            step={each.data["id"]: count for each, count in step.calls.items()},
            step_name=step.name,
            others=step.others,
            updates_state=any(each.state_bytes for each in step.calls),
        )

    def _stop(self) -> None:
        self._request.note(modules=[*observations.module_files()], has_stopped=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed.
                stream.flush()
        os._exit(0)  # This finishes the report, and runs no more of the script.

    def _note_end(self) -> None:
        self._request.note(modules=[*observations.module_files()])
        if not self._request.step_name and (step := self._loops.step()):
            self._note_step(step)
        if error := getattr(sys, "last_value", None):
            self._request.note(error_source=observations.source_of(error))


def _types(specs: Iterable[ArraySpec]) -> collections.Counter[Hashable]:
    arrays = (each for each in specs if each.shape.size > 1)
    return collections.Counter((each.shape.element_type, each.global_dims) for each in arrays)
