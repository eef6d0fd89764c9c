"""A host as the launcher sees it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from pocketpod.hosts import control_channel
from pocketpod.launch import host, output, process_tree, stacks
from pocketpod.launch.stalls import Progress, Wait

_STACK_SECONDS = 2.0
_EXIT_SECONDS = 10.0


class Child:
    def __init__(
        self,
        program: Sequence[str],
        environment: Mapping[str, str],
        *,
        index: int,
        count: int,
        coordinator: str,
        key: str,
        fatal_launch: int,
    ) -> None:
        self.index = index
        self.relay = output.Relay(index, count)
        self.progress = Progress()
        self.failure: control_channel.Failed | None = None
        self.broken: control_channel.Broken | None = None
        self._messages, self._stacks = output.Pipe(), output.Pipe()
        ends = (self._messages.writing_end, self._stacks.writing_end)
        worker = control_channel.WorkerConfig(
            index, count, coordinator, key, fatal_launch, *ends
        ).to_pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", host.__name__, str(worker), *program],
            env=environment,
            stdin=None if index == 0 else subprocess.DEVNULL,
            stdout=self.relay.pipes[output.STDOUT].writing_end,
            stderr=self.relay.pipes[output.STDERR].writing_end,
            pass_fds=(worker, *ends),
        )
        os.close(worker)
        for pipe in self._pipes():
            os.close(pipe.writing_end)

    @property
    def code(self) -> int | None:
        """Its exit code, or minus the signal that it died of."""
        return self._process.returncode

    def descriptors(self, *, with_output: bool) -> list[int]:
        pipes = [self._messages, *(self.relay.pipes.values() if with_output else ())]
        return [pipe.descriptor for pipe in pipes if pipe.is_open]

    def catch_up(self) -> None:
        has_ended = self._process.poll() is not None  # First, so that its last words are heard.
        for message in self._messages.lines():
            with contextlib.suppress(ValueError):  # It died in the middle of one.
                self._hear(control_channel.decode(message))
        if has_ended:
            self.progress = Progress(self.progress.stage, is_finished=True)
        elif not process_tree.is_stopped(self._process.pid):
            self.progress.stopped_since = None
        elif self.progress.stopped_since is None:
            self.progress.stopped_since = time.monotonic()

    def await_end_if_dying(self) -> None:
        if self.code is None and process_tree.is_exiting(self._process.pid):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self.catch_up()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stack(self) -> str:
        """Where it is. The answer comes from a signal handler, GIL or not."""
        self._stacks.read()
        self._process.send_signal(host.STACK_SIGNAL)
        text, patience = b"", _STACK_SECONDS
        while (
            self._stacks.is_open and select.select([self._stacks.descriptor], [], [], patience)[0]
        ):
            text, patience = text + self._stacks.read(), 0.05
        return stacks.render(text.decode(errors="replace"))

    def kill(self) -> None:
        self._process.send_signal(signal.SIGKILL)

    def close(self) -> None:
        """For after `kill`."""
        self._process.wait()
        self.relay.pass_on()
        self.relay.pass_on(is_last=True)
        for pipe in self._pipes():
            os.close(pipe.descriptor)

    def _pipes(self) -> list[output.Pipe]:
        return [self._messages, self._stacks, *self.relay.pipes.values()]

    def _hear(self, message: control_channel.Message) -> None:
        progress, now = self.progress, time.monotonic()
        match message:
            case control_channel.Reached(stage) if stage > progress.stage:
                progress.stage, progress.stage_since = control_channel.Stage(stage), now
            case control_channel.Waiting(hosts, what, seconds):
                wait = Wait(frozenset(hosts), what, now - seconds) if hosts else None
                progress.wait = wait if type(message) is control_channel.Waiting else None
                progress.hold = wait if type(message) is control_channel.Holding else None
                progress.program = wait if type(message) is control_channel.Running else None
            case control_channel.Failed():
                self.failure = message
            case control_channel.Broken():
                self.broken = message
            case control_channel.Finished():
                progress.is_finished = True
