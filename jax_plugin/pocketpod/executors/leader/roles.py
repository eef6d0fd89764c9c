"""What each host does in a launch of a folded program: it leads, it follows, or it is alone."""

import abc
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pocketpod.analysis.device_module import ArraySpec
from pocketpod.compat.callbacks import HostCallback
from pocketpod.compiler.program import Program
from pocketpod.executors.interface import Executable, Runner, layout_id
from pocketpod.executors.leader import whole_arrays
from pocketpod.executors.leader.messages import (
    LAUNCHES,
    Arguments,
    Call,
    Failed,
    Messenger,
    Received,
    Results,
    Returned,
)
from pocketpod.executors.leader.remote_arrays import (
    ArrayClient,
    ArrayServer,
    RelyingOn,
    RemoteArray,
)
from pocketpod.executors.leader.whole_arrays import Array, Part, WholeProgram


@dataclasses.dataclass(eq=False)
class _Imported:
    """An argument that the plugin has made of this host's shards. It may pass it again."""

    value: Any
    """It is the list of shards until the leader has joined and kept them, and then that array."""


class Role(abc.ABC):
    """One host's part in one program."""

    def __init__(self, program: Program, host: int, owners: Sequence[int]) -> None:
        """`owners` has the host of each of the program's devices."""
        self._name, self._callbacks = program.name, program.callbacks
        self._host, self._owners = host, owners
        self._positions: dict[int, list[int]] = {}
        for position, owner in enumerate(owners):
            self._positions.setdefault(owner, []).append(position)

    @property
    def local_positions(self) -> list[int]:
        return self._positions[self._host]

    def wrap(self, folded: Executable, placement: int) -> Executable:
        """Returns an executable on this host's shards. Its arrays serve all of one `placement`."""

        def by_shard(spec: ArraySpec) -> ArraySpec:
            storage = placement, spec.shape.element_type, spec.shape.dims
            return dataclasses.replace(spec, layout_id=layout_id(storage), tiling=None)

        def import_array(parameter: int, views: Sequence[Any], _stacking: object) -> _Imported:
            return _Imported(whole_arrays.from_views(views, folded.parameters[parameter].shape))

        program = WholeProgram(folded, self._positions)
        runner = dataclasses.replace(
            Runner.without_work([*map(by_shard, folded.runner.results)], self._read),
            start=lambda arguments, _: self._launch(program, arguments),
            take_results=list,
            devices=len(self.local_positions),
            machine_bytes=folded.runner.machine_bytes,
        )
        parameters = [*map(by_shard, folded.parameters)]
        return dataclasses.replace(
            folded, parameters=parameters, runner=runner, import_array=import_array, specialize=None
        )

    def call_back(self, index: int, position: int, arguments: Sequence[Any]) -> object:
        """Is the `Router` of the program's callbacks."""
        callback = self._callback(index)
        if self._owners[position] == self._host:
            return callback.function(*arguments)
        token, arrays = arguments[: callback.has_token], arguments[callback.has_token :]
        return *token, *self._call_elsewhere(self._owners[position], index, arrays)

    @abc.abstractmethod
    def _launch(self, program: WholeProgram, arguments: Sequence[Any]) -> Sequence[object]:
        """Returns the results once the program has run, or raises as all of its hosts do."""

    def _read(self, array: Any, shard: int) -> tuple[Array, bool]:
        # The shard counts as a copy, so that the plugin hands out no address within the array.
        return array.shards([self.local_positions[shard]])[0], True

    def _call_elsewhere(self, host: int, index: int, arrays: Sequence[Array]) -> Sequence[Array]:
        return ()

    def _callback(self, index: int) -> HostCallback:
        callback = self._callbacks[index]
        assert isinstance(callback, HostCallback)
        return callback


class Alone(Role):
    """The other hosts are absent, so their shards are uncomputed and their callbacks skipped."""

    def _launch(self, program: WholeProgram, arguments: Sequence[Any]) -> Sequence[object]:
        outcome = program.run({self._host: [*map(_value, arguments)]})
        _keep(arguments, outcome.joined)
        return outcome.results


class Leader(Role):
    def __init__(
        self, program: Program, owners: Sequence[int], messenger: Messenger, server: ArrayServer
    ) -> None:
        super().__init__(program, min(owners), owners)
        self._followers = sorted(self._positions)[1:]
        self._messenger, self._server = messenger, server
        self._one_call_at_a_time = threading.Lock()

    def _launch(self, program: WholeProgram, arguments: Sequence[Any]) -> Sequence[object]:
        received = [self._messenger.receive(host, LAUNCHES) for host in self._followers]
        try:
            parts = {each.host: self._parts(each) for each in received}
            outcome = program.run({self._host: [*map(_value, arguments)], **parts})
        except Exception as cause:
            self._messenger.send(self._followers, LAUNCHES, Failed.of(cause))
            raise
        add = functools.partial(self._server.add, holders=len(self._followers))
        results = [None if array is None else add(array) for array in outcome.results]
        joined = [(parameter, add(array)) for parameter, array in outcome.joined.items()]
        self._messenger.send(self._followers, LAUNCHES, Results(results, joined))
        _keep(arguments, outcome.joined)
        return outcome.results

    def _parts(self, received: Received) -> list[Part]:
        message, shards = received.message, received.arrays
        if isinstance(message, Failed):
            raise message.as_error()
        assert isinstance(message, Arguments)
        self._server.release(message.released)

        def part(described: int | list[int] | None) -> Part:
            if isinstance(described, list):
                return [shards[i] for i in described]
            return None if described is None else self._server[described]

        return [*map(part, message.arguments)]

    def _call_elsewhere(self, host: int, index: int, arrays: Sequence[Array]) -> Sequence[Array]:
        with self._one_call_at_a_time:
            self._messenger.send([host], LAUNCHES, Call(index), arrays)
            answer = self._messenger.receive(host, LAUNCHES)
        if isinstance(answer.message, Failed):
            raise RuntimeError(f"A callback raised on host {host}: {answer.message.text}")
        return answer.arrays


class Follower(Role):
    def __init__(
        self,
        program: Program,
        host: int,
        owners: Sequence[int],
        messenger: Messenger,
        client: ArrayClient,
        relying_on: RelyingOn,
    ) -> None:
        super().__init__(program, host, owners)
        self._leader, self._messenger = min(owners), messenger
        self._client, self._relying_on = client, relying_on

    def _launch(self, program: WholeProgram, arguments: Sequence[Any]) -> Sequence[object]:
        with self._relying_on(self._leader, self._name):
            self._answer(lambda: self._describe(arguments))
            while isinstance((received := self._receive()).message, Call):
                self._answer(functools.partial(self._call, received.message, received.arrays))
        message, remote = received.message, functools.partial(RemoteArray, self._client)
        if isinstance(message, Failed):
            raise message.as_error()
        assert isinstance(message, Results)
        _keep(arguments, {parameter: remote(number) for parameter, number in message.joined})
        return [None if number is None else remote(number) for number in message.results]

    def _read(self, array: Any, shard: int) -> tuple[Array, bool]:
        return array.shard(self.local_positions[shard]), True

    def _receive(self) -> Received:
        return self._messenger.receive(self._leader, LAUNCHES)

    def _answer(self, make: Callable[[], tuple[Arguments | Returned, Sequence[Array]]]) -> None:
        """Sends what `make` returns, or its error, since the leader waits for an answer."""
        try:
            self._messenger.send([self._leader], LAUNCHES, *make())
        except BaseException as cause:
            self._messenger.send([self._leader], LAUNCHES, Failed.of(cause))

    def _describe(self, arguments: Sequence[Any]) -> tuple[Arguments, list[Array]]:
        sent: dict[int, tuple[int, Array]] = {}

        def describe(value: Any) -> int | list[int] | None:
            if isinstance(value, list):
                return [sent.setdefault(id(shard), (len(sent), shard))[0] for shard in value]
            return None if value is None else int(value.number)

        described = [describe(_value(each)) for each in arguments]
        return Arguments(described, self._client.take_released()), [s for _, s in sent.values()]

    def _call(self, call: Call, arrays: Sequence[Array]) -> tuple[Returned, Sequence[Array]]:
        callback = self._callback(call.callback)
        returned: Any = callback(*[None] * callback.has_token, *arrays)
        return Returned(), returned[callback.has_token :]


def _value(argument: Any) -> Any:
    return argument.value if isinstance(argument, _Imported) else argument


def _keep(arguments: Sequence[Any], joined: Mapping[int, object]) -> None:
    """Lets imported arguments drop their shards, for the arrays that were joined from them."""
    for parameter, array in joined.items():
        if isinstance(arguments[parameter], _Imported):
            arguments[parameter].value = array
