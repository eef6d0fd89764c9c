"""The launcher's handle on one host: its process, its output and its last reported state."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from pocketpod.hosts import control_channel
from pocketpod.hosts.control_channel import HostFolder, WorkerConfig
from pocketpod.launch import host_main, output, process_tree, stacks
from pocketpod.launch.command import CANNOT_EXECUTE, PythonProgram
from pocketpod.launch.stalls import HostState, Wait

_STACK_TIMEOUT_SECONDS = 2.0
_EXIT_TIMEOUT_SECONDS = 10.0
_STOP_CHECK_SECONDS = 0.25


def start(
    hosts: Sequence["HostProcess"], program: PythonProgram, environment: Mapping[str, str]
) -> None:
    """Starts the first of `hosts`, which forks the others once it has imported their libraries."""
    workers = [host.config for host in hosts]
    configs = control_channel.write_configs(workers)
    argv = host_main.command(configs, program.interpreter, [program.kind, *program.arguments])
    descriptors = [configs, *(each for worker in workers for each in worker.descriptors)]
    _spawn(hosts[0], argv, environment, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)


def start_command(host: "HostProcess", argv: Sequence[str], environment: Mapping[str, str]) -> None:
    """Starts a program that is not Python's. The Python that it starts becomes the host."""
    variables = {**environment, "PYTHONUNBUFFERED": "1"}
    if host.folder:
        variables[control_channel.HOST_VARIABLE] = str(host.folder.path)
    _spawn(host, argv, variables, ())
    for descriptor in host.config.descriptors:
        os.close(descriptor)


def _spawn(
    host: "HostProcess", argv: Sequence[str], environment: Mapping[str, str], kept: Sequence[int]
) -> None:
    try:
        process = subprocess.Popen(
            argv,
            env=environment,
            stdin=None if host.index == 0 else subprocess.DEVNULL,
            stdout=host.config.stdout,
            stderr=host.config.stderr,
            pass_fds=kept,
        )
    except OSError as error:
        host.failure = control_channel.ScriptFailed(CANNOT_EXECUTE, f"cannot be started: {error}")
    else:
        host.pid, process.returncode = process.pid, 0  # Popen must not reap it.


class HostProcess:
    def __init__(
        self, make_config: Callable[..., WorkerConfig], sink: output.Sink, folder: HostFolder | None
    ) -> None:
        """`make_config` takes the descriptors that the host is to write to.

        A `folder` is for a host whose command may leave the pod to a Python that it starts.
        """
        self.folder = folder
        if folder:
            folder.path.mkdir()
        self._messages, self._stacks = map(output.Pipe, folder.pipes if folder else (None, None))
        self._output = {output.STDOUT: output.Pipe(), output.STDERR: output.Pipe()}
        self.config = make_config(*(pipe.write_end for pipe in self._pipes()))
        if folder:
            folder.write(self.config)
        self.index, self._sink = self.config.index, sink
        self.pid: int | None = None
        """It is None until the host has been forked."""
        self._python: int | None = None
        """The process that runs the host's Python, once it has said so. It may be below `pid`."""
        self.code: int | None = None
        """The host's exit code, minus the signal that it died of, or None while it runs."""
        self.state = HostState()
        self.failure: control_channel.ScriptFailed | None = None
        self.broken: control_channel.JobBroken | None = None
        self._next_stop_check = 0.0

    @property
    def may_print(self) -> bool:
        return any(pipe.is_open for pipe in self._output.values())

    def descriptors(self, *, with_output: bool) -> list[int]:
        pipes = [self._messages, *(self._output.values() if with_output else ())]
        return [pipe.descriptor for pipe in pipes if pipe.is_open]

    def forward(self, *, is_last: bool = False) -> None:
        for stream, pipe in self._output.items():
            self._sink.add(self.index, stream, pipe.lines(is_last=is_last))

    def poll(self) -> None:
        # Reaping comes first, so that no message from before the exit is missed.
        self._reap(os.WNOHANG)
        for message in self._messages.lines():
            with contextlib.suppress(ValueError):  # The host died in the middle of a message.
                self._handle(control_channel.decode(message))
        if self.pid is None and not self._messages.is_open:
            self.code = 1  # Its template has failed.
        if self.code is not None:
            stage, compiled = self.state.stage, self.state.last_compiling
            self.state = HostState(stage, last_compiling=compiled, is_finished=True)
        elif self.pid and (now := time.monotonic()) >= self._next_stop_check:
            self._next_stop_check = now + _STOP_CHECK_SECONDS
            is_stopped = process_tree.is_stopped(self._python or self.pid)
            self.state.stopped_since = (self.state.stopped_since or now) if is_stopped else None

    def wait_if_exiting(self) -> None:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while (
            self.pid
            and self.code is None
            and process_tree.is_exiting(self.pid)
            and time.monotonic() < deadline
        ):
            time.sleep(0.001)
            self.poll()

    def send_signal(self, number: int) -> None:
        if self.pid and self.code is None:
            self._signal_python_below(number)
            os.kill(self.pid, number)

    def stack(self) -> str:
        """Returns the host's Python stack. A signal handler writes it, without needing the GIL."""
        self._stacks.read()
        if self._python != self.pid:
            self._signal_python_below(control_channel.STACK_SIGNAL)
        else:
            self.send_signal(control_channel.STACK_SIGNAL)
        text, timeout = b"", _STACK_TIMEOUT_SECONDS
        while self._stacks.is_open and output.readable([self._stacks.descriptor], timeout):
            text, timeout = text + self._stacks.read(), 0.05
        return stacks.render(text.decode(errors="replace"))

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def close(self) -> None:
        """Reaps the process, forwards its remaining output and closes its pipes. Kill it first."""
        self._reap(0)
        self.forward()
        self.forward(is_last=True)
        for pipe in self._pipes():
            os.close(pipe.descriptor)

    def _signal_python_below(self, number: int) -> None:
        # That process is not our child, so its id may have gone to another since.
        if self.pid and self._python not in (None, self.pid):
            below = process_tree.descendants(self.pid)
            process_tree.send_to_all((each for each in below if each.pid == self._python), number)

    def _reap(self, options: int) -> None:
        if self.pid and self.code is None:
            ended, status = os.waitpid(self.pid, options)
            self.code = os.waitstatus_to_exitcode(status) if ended else None

    def _pipes(self) -> list[output.Pipe]:
        return [self._messages, self._stacks, *self._output.values()]

    def _handle(self, message: control_channel.Message) -> None:
        state, now = self.state, time.monotonic()
        match message:
            case control_channel.Started(pid):
                self.pid = self._python = pid
            case control_channel.Claimed(pid):
                self._python = pid
            case control_channel.StageReached(stage) if stage > state.stage:
                state.stage, state.stage_since = control_channel.Stage(stage), now
            case control_channel.Waiting(hosts, what, seconds):
                wait = Wait(frozenset(hosts), what, now - seconds) if hosts else None
                state.wait = wait if type(message) is control_channel.Waiting else None
                state.blocking = wait if type(message) is control_channel.Blocking else None
                state.program = wait if type(message) is control_channel.Running else None
                state.relying = wait if type(message) is control_channel.Relying else None
                if type(message) is control_channel.Compiling:
                    state.last_compiling = now
            case control_channel.ScriptFailed():
                self.failure = message
            case control_channel.JobBroken():
                self.broken = message
            case control_channel.ScriptFinished():
                state.is_finished = True
