"""The launcher's handle on one host: its process, its output and its last reported state."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from pocketpod.hosts import control_channel
from pocketpod.launch import host_main, output, process_tree, stacks
from pocketpod.launch.stalls import HostState, Wait

_STACK_TIMEOUT_SECONDS = 2.0
_EXIT_TIMEOUT_SECONDS = 10.0


class HostProcess:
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
        self.forwarder = output.Forwarder(index, count)
        self.state = HostState()
        self.failure: control_channel.ScriptFailed | None = None
        self.broken: control_channel.JobBroken | None = None
        self._messages, self._stacks = output.Pipe(), output.Pipe()
        write_ends = (self._messages.write_end, self._stacks.write_end)
        config_pipe = control_channel.WorkerConfig(
            index, count, coordinator, key, fatal_launch, *write_ends
        ).to_pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", host_main.__name__, str(config_pipe), *program],
            env=environment,
            stdin=None if index == 0 else subprocess.DEVNULL,
            stdout=self.forwarder.pipes[output.STDOUT].write_end,
            stderr=self.forwarder.pipes[output.STDERR].write_end,
            pass_fds=(config_pipe, *write_ends),
        )
        os.close(config_pipe)
        for pipe in self._pipes():
            os.close(pipe.write_end)

    @property
    def code(self) -> int | None:
        """The host's exit code, minus the signal that it died of, or None while it runs."""
        return self._process.returncode

    def descriptors(self, *, with_output: bool) -> list[int]:
        pipes = [self._messages, *(self.forwarder.pipes.values() if with_output else ())]
        return [pipe.descriptor for pipe in pipes if pipe.is_open]

    def poll(self) -> None:
        # The exit is checked first, so that no message from before it is missed.
        has_ended = self._process.poll() is not None
        for message in self._messages.lines():
            with contextlib.suppress(ValueError):  # The host died in the middle of a message.
                self._handle(control_channel.decode(message))
        if has_ended:
            self.state = HostState(self.state.stage, is_finished=True)
        elif not process_tree.is_stopped(self._process.pid):
            self.state.stopped_since = None
        elif self.state.stopped_since is None:
            self.state.stopped_since = time.monotonic()

    def wait_if_exiting(self) -> None:
        if self.code is None and process_tree.is_exiting(self._process.pid):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_SECONDS)
            self.poll()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stack(self) -> str:
        """Returns the host's Python stack. A signal handler writes it, without needing the GIL."""
        self._stacks.read()
        self._process.send_signal(host_main.STACK_SIGNAL)
        text, timeout = b"", _STACK_TIMEOUT_SECONDS
        while self._stacks.is_open and select.select([self._stacks.descriptor], [], [], timeout)[0]:
            text, timeout = text + self._stacks.read(), 0.05
        return stacks.render(text.decode(errors="replace"))

    def kill(self) -> None:
        self._process.send_signal(signal.SIGKILL)

    def close(self) -> None:
        """Reaps the process, forwards its remaining output and closes its pipes. Kill it first."""
        self._process.wait()
        self.forwarder.forward()
        self.forwarder.forward(is_last=True)
        for pipe in self._pipes():
            os.close(pipe.descriptor)

    def _pipes(self) -> list[output.Pipe]:
        return [self._messages, self._stacks, *self.forwarder.pipes.values()]

    def _handle(self, message: control_channel.Message) -> None:
        state, now = self.state, time.monotonic()
        match message:
            case control_channel.StageReached(stage) if stage > state.stage:
                state.stage, state.stage_since = control_channel.Stage(stage), now
            case control_channel.Waiting(hosts, what, seconds):
                wait = Wait(frozenset(hosts), what, now - seconds) if hosts else None
                state.wait = wait if type(message) is control_channel.Waiting else None
                state.blocking = wait if type(message) is control_channel.Blocking else None
                state.program = wait if type(message) is control_channel.Running else None
            case control_channel.ScriptFailed():
                self.failure = message
            case control_channel.JobBroken():
                self.broken = message
            case control_channel.ScriptFinished():
                state.is_finished = True
