"""One run of a job, from the start of its hosts to the end of the last."""

import dataclasses
import secrets
import select
import signal
import socket
import time
from collections.abc import Mapping, Sequence

from pocketpod.hosts.control_channel import NOTICE_SECONDS
from pocketpod.hosts.sharing import named
from pocketpod.launch import output, process_tree, stalls
from pocketpod.launch.child import Child
from pocketpod.launch.options import Kill, Options

TIMED_OUT = 124
"""The exit code, as `timeout` has it."""

_TICK_SECONDS = 0.1
# Once the job has failed, its hosts get this long to print why and to run their exit handlers.
_GRACE_SECONDS = 2.0
_MAX_STACKS = 4


@dataclasses.dataclass(frozen=True)
class Outcome:
    code: int
    """Negative for a signal that the launcher itself got."""
    text: str = ""
    culprit: int | None = None


class Interruptions:
    """What ends a job from outside: a stop signal, or the death of the launcher's other half."""

    def __init__(self, lifeline: int) -> None:
        self.lifeline = lifeline
        self._signal: int | None = None
        for number in process_tree.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: setattr(self, "_signal", received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, process_tree.STOP_SIGNALS)

    def signal(self) -> int | None:
        return signal.SIGKILL if _readable([self.lifeline], 0) else self._signal


class Attempt:
    def __init__(self, options: Options, kill: Kill | None, interruptions: Interruptions) -> None:
        self._options = options
        self._kill = kill
        self._interruptions = interruptions
        self._key = secrets.token_hex(32)
        self._children: list[Child] = []
        self._reported: frozenset[int] = frozenset()

    def run(self, program: Sequence[str], environment: Mapping[str, str]) -> Outcome:
        with socket.socket() as reserved:
            # The coordinator's server shares the port in the same way, and nobody else is given it.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reserved.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{reserved.getsockname()[1]}"
            for index in range(self._options.hosts):
                self._start(program, environment, index, coordinator)
            while (outcome := self._verdict()) is None:
                self._listen(self._children)
            self._wind_down(outcome)
        return outcome

    def _start(
        self, program: Sequence[str], environment: Mapping[str, str], index: int, coordinator: str
    ) -> None:
        child = Child(
            program,
            environment,
            index=index,
            count=self._options.hosts,
            coordinator=coordinator,
            key=self._key,
            fatal_launch=self._kill.turn if self._kill and self._kill.host == index else 0,
        )
        self._children.append(child)

    def _listen(self, speakers: Sequence[Child]) -> None:
        """Passes on what `speakers` have printed, and then waits for more or for news."""
        for child in speakers:
            child.relay.pass_on()
        watched = [d for c in self._children for d in c.descriptors(with_output=c in speakers)]
        _readable([self._interruptions.lifeline, *watched], _TICK_SECONDS)
        for child in self._children:
            child.catch_up()
        # What they have said may be the effect of a death that has no exit code yet.
        for child in self._children:
            child.await_end_if_dying()

    def _verdict(self) -> Outcome | None:
        """Causes come before what they bring about in other hosts."""
        if number := self._interruptions.signal():
            return Outcome(-number)
        for child in self._children:
            if child.code and not child.failure:
                return self._death_of(child, child.code)
        for child in self._children:
            if failure := child.failure:
                return Outcome(failure.code, f"host {child.index} {failure.how}", child.index)
        for child in self._children:
            if child.broken:
                return Outcome(1, child.broken.cause)
        if all(child.code == 0 for child in self._children):
            return Outcome(0)
        return self._check_waits()

    def _death_of(self, child: Child, code: int) -> Outcome:
        if code > 0:
            return Outcome(code, f"host {child.index} exited with code {code}", child.index)
        text = f"host {child.index} died of signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL and self._kill and self._kill.host == child.index:
            text = f"host {child.index} was killed, by --fail-host {self._kill}"
        return Outcome(128 - code, text, child.index)

    def _check_waits(self) -> Outcome | None:
        hosts, now = [child.progress for child in self._children], time.monotonic()
        if desertion := stalls.desertion(hosts):
            return Outcome(1, desertion)
        timeout = self._options.timeout
        if timeout is not None and (stall := stalls.find(hosts, now, timeout)):
            output.say(self._with_stacks(stall))
            return Outcome(
                TIMED_OUT, f"gave up on {named(stall.missing)}, at --timeout {timeout:g}"
            )
        stall = stalls.find(hosts, now, NOTICE_SECONDS)
        if stall and not stall.missing <= self._reported:
            limit = (
                "Use --timeout to bound that."
                if timeout is None
                else f"The limit is {timeout:g} s."
            )
            output.say(f"{self._with_stacks(stall)}\nThe job goes on waiting. {limit}")
        self._reported = stall.missing if stall else frozenset()
        return None

    def _with_stacks(self, stall: stalls.Stall) -> str:
        text = stall.text
        for host in sorted(stall.missing)[:_MAX_STACKS]:
            if self._children[host].progress.stopped_since is not None:
                text += f"\nHost {host} has been stopped, by a signal or a debugger."
                continue
            stack = self._children[host].stack() or "  (in no Python code, or it did not answer)"
            text += f"\nHost {host} is at (most recent call last):\n{stack.rstrip()}"
        return text

    def _wind_down(self, outcome: Outcome) -> None:
        """The culprit's output comes first, and the others' stays in their pipes until then."""
        culprits = [child for child in self._children if child.index == outcome.culprit]
        if outcome.code < 0:
            for child in self._children:
                child.send_signal(-outcome.code)
        deadline = time.monotonic() + (0 if outcome.code == TIMED_OUT else _GRACE_SECONDS)
        for speakers in (culprits, self._children):
            while time.monotonic() < deadline and not all(map(_is_done, speakers)):
                self._listen(speakers)
            for child in speakers:
                child.relay.pass_on()
        # Host 0 goes last, or the others might yet report the loss of their coordinator.
        for child in reversed(self._children):
            child.kill()
        for child in sorted(self._children, key=lambda child: child not in culprits):
            child.close()
        process_tree.end_descendants()


def _is_done(child: Child) -> bool:
    return child.progress.is_finished


def _readable(descriptors: Sequence[int], seconds: float) -> bool:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(1000 * seconds))
