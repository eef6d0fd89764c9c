"""One run of a job, from the start of its hosts to the end of the last."""

import dataclasses
import functools
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence

from pocketpod.hosts.control_channel import NOTICE_SECONDS, HostFolder, WorkerConfig
from pocketpod.hosts.sharing import format_hosts
from pocketpod.launch import host_process, output, process_tree, stalls
from pocketpod.launch.command import Command
from pocketpod.launch.host_process import HostProcess
from pocketpod.launch.options import InjectedFailure, Options

TIMED_OUT = 124
"""The exit code of a job that reaches --timeout. The `timeout` command uses the same."""

_POLL_SECONDS = 0.1
# Once the job has failed, its hosts get this long to print why and to run their exit handlers.
_GRACE_SECONDS = 2.0
_MAX_STACKS = 4
# Each poll visits all hosts, so the more there are, the more news is left to pile up before it.
_PAUSE_SECONDS_PER_HOST = 0.0005
# Hosts that are forked from one template share its seed for the hashes of strings. With several,
# a script that depends on the order of a set still makes its hosts diverge, as on a pod.
_TEMPLATES = 4


@dataclasses.dataclass(frozen=True)
class Outcome:
    code: int
    """The launcher's exit code, or minus the signal that the launcher itself received."""
    message: str = ""
    failed_host: int | None = None


class StopRequests:
    """Records requests to stop the job: a stop signal, or the death of the launcher's parent."""

    def __init__(self, parent_pipe: int) -> None:
        self.parent_pipe = parent_pipe
        self._signal: int | None = None
        for number in process_tree.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: setattr(self, "_signal", received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, process_tree.STOP_SIGNALS)

    def signal(self) -> int | None:
        return signal.SIGKILL if output.readable([self.parent_pipe], 0) else self._signal


class Attempt:
    def __init__(
        self, options: Options, fail_host: InjectedFailure | None, stop_requests: StopRequests
    ) -> None:
        self._options = options
        self._fail_host = fail_host
        self._stop_requests = stop_requests
        self._key = secrets.token_hex(32)
        self._hosts: list[HostProcess] = []
        self._sink = output.Sink(options.hosts)
        self._reported: frozenset[int] = frozenset()

    def run(self, command: Command, environment: Mapping[str, str]) -> Outcome:
        with (
            socket.socket() as reserved,
            tempfile.TemporaryDirectory(prefix="pocketpod-") as scratch,
        ):
            # This reserves a port. The coordinator can still bind it, as it sets SO_REUSEPORT too.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reserved.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{reserved.getsockname()[1]}"
            self._hosts = [
                self._host(i, coordinator, scratch, command) for i in range(self._options.hosts)
            ]
            self._start(command, environment)
            while (outcome := self._outcome()) is None:
                self._poll(self._hosts)
            self._shut_down(outcome)
        return outcome

    def _start(self, command: Command, environment: Mapping[str, str]) -> None:
        if command.python:
            for first in range(min(_TEMPLATES, len(self._hosts))):
                host_process.start(self._hosts[first::_TEMPLATES], command.python, environment)
        else:
            for host in self._hosts:
                host_process.start_command(host, command.argv, environment)

    def _host(self, index: int, coordinator: str, scratch: str, command: Command) -> HostProcess:
        failure = self._fail_host
        fatal_launch = failure.launch if failure and failure.host == index else 0
        fields = index, self._options.hosts, coordinator, self._key, fatal_launch, scratch
        # A lone host joins no job, so its Pythons run as they do without hosts.
        has_folder = not command.is_script and self._options.hosts > 1
        folder = HostFolder.of(scratch, index) if has_folder else None
        return HostProcess(functools.partial(WorkerConfig, *fields), self._sink, folder)

    def _poll(self, forwarded: Sequence[HostProcess]) -> None:
        """Forwards the output of `forwarded`, waits briefly, and updates every host's state."""
        for host in forwarded:
            host.forward()
        self._sink.flush([host.index for host in self._hosts if host.may_print])
        chosen = {*forwarded}
        watched = [d for c in self._hosts for d in c.descriptors(with_output=c in chosen)]
        output.readable([self._stop_requests.parent_pipe, *watched], _POLL_SECONDS)
        time.sleep(_PAUSE_SECONDS_PER_HOST * len(self._hosts))
        for host in self._hosts:
            host.poll()
        # A failure that one host reports may be due to another's death, with no exit code yet.
        if any(host.code or host.failure or host.broken for host in self._hosts):
            for host in self._hosts:
                host.wait_if_exiting()

    def _outcome(self) -> Outcome | None:
        """Returns how the job ended, or None. It checks causes before their effects on others."""
        if number := self._stop_requests.signal():
            return Outcome(-number)
        for host in sorted(self._hosts, key=lambda host: host.pid is None):
            if host.code and not host.failure:
                return self._outcome_of_exit(host, host.code)
        for host in self._hosts:
            if failure := host.failure:
                return Outcome(failure.code, f"host {host.index} {failure.how}", host.index)
        for host in self._hosts:
            if host.broken:
                return Outcome(1, host.broken.cause)
        if all(host.code == 0 for host in self._hosts):
            return Outcome(0)
        return self._check_stalls()

    def _outcome_of_exit(self, host: HostProcess, code: int) -> Outcome:
        if code > 0:
            return Outcome(code, f"host {host.index} exited with code {code}", host.index)
        text = f"host {host.index} died of signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL and self._fail_host and self._fail_host.host == host.index:
            text = f"host {host.index} was killed, by --fail-host {self._fail_host}"
        return Outcome(128 - code, text, host.index)

    def _check_stalls(self) -> Outcome | None:
        states, now = [host.state for host in self._hosts], time.monotonic()
        if early_exit := stalls.find_early_exit(states):
            return Outcome(1, early_exit)
        timeout = self._options.timeout
        if timeout is not None and (stall := stalls.find(states, now, timeout)):
            output.log(self._with_stacks(stall))
            return Outcome(
                TIMED_OUT, f"gave up on {format_hosts(stall.missing)}, at --timeout {timeout:g}"
            )
        stall = stalls.find(states, now, NOTICE_SECONDS)
        if stall and not stall.missing <= self._reported:
            limit = (
                "Use --timeout to bound that."
                if timeout is None
                else f"The limit is {timeout:g} s."
            )
            output.log(f"{self._with_stacks(stall)}\nThe job goes on waiting. {limit}")
        self._reported = stall.missing if stall else frozenset()
        return None

    def _with_stacks(self, stall: stalls.Stall) -> str:
        text = stall.text
        for index in sorted(stall.missing)[:_MAX_STACKS]:
            if self._hosts[index].state.stopped_since is not None:
                text += f"\nHost {index} has been stopped, by a signal or a debugger."
                continue
            stack = self._hosts[index].stack() or "  (in no Python code, or it did not answer)"
            text += f"\nHost {index} is at (most recent call last):\n{stack.rstrip()}"
        return text

    def _shut_down(self, outcome: Outcome) -> None:
        """Ends all hosts, and forwards the failed host's last output before the others'."""
        failed = [host for host in self._hosts if host.index == outcome.failed_host]
        if outcome.code < 0:
            for host in self._hosts:
                host.send_signal(-outcome.code)
        deadline = time.monotonic() + (0 if outcome.code == TIMED_OUT else _GRACE_SECONDS)
        for forwarded in (failed, self._hosts):
            while time.monotonic() < deadline and not all(map(_is_finished, forwarded)):
                self._poll(forwarded)
            for host in forwarded:
                host.forward()
        # Host 0 goes last, or the others might yet report the loss of their coordinator.
        for host in reversed(self._hosts):
            host.kill()
        for host in sorted(self._hosts, key=lambda host: host not in failed):
            host.close()
        self._sink.flush()
        process_tree.kill_descendants()


def _is_finished(host: HostProcess) -> bool:
    return host.state.is_finished
