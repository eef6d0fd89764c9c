"""Runs a folded program on arguments that come in parts, one from each host."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketpod import _native, hlo
from pocketpod.analysis.device_module import ArraySpec
from pocketpod.executors import xla_cpu
from pocketpod.executors.fold.program import Stack
from pocketpod.executors.interface import Executable

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class _Stored:
    array: Any
    spec: ArraySpec


class WholeArray:
    """An array of a folded program, which has the shards of all of the program's devices."""

    def __init__(self, stored: _Stored, read: Callable[[Any, int], tuple[Array, bool]]) -> None:
        self.stored, self._read = stored, read
        """It may be replaced at any time, by another form of the same shards."""

    def shards(self, positions: Sequence[int]) -> list[Array]:
        """Returns views of the shards at these positions. Replicas get one and the same object."""
        spec = (stored := self.stored).spec
        array = stored.array.array if isinstance(stored.array, Stack) else stored.array
        if spec.shape.is_token:
            return [np.empty(*xla_cpu.as_array(spec.shape))] * len(positions)
        whole, (grid, tiles) = self._read(array, 0)[0], _tiling(spec)
        views = {
            tile: whole[_index(grid, tile, spec.shape.dims)]
            for tile in {tiles[position] for position in positions}
        }
        return [views[tiles[position]] for position in positions]

    def replicas_of(self, position: int) -> list[int]:
        _, tiles = _tiling(self.stored.spec)
        return [other for other, tile in enumerate(tiles) if tile == tiles[position]]


Part = WholeArray | Sequence[Array] | None
"""A host's part of an argument: an array that has its shards, or those shards, or None if they are
uncomputed.
"""


@dataclasses.dataclass(frozen=True)
class Outcome:
    results: list[WholeArray | None]
    joined: dict[int, WholeArray]
    """The arrays that were joined from shards and can serve again, by their parameter."""


class WholeProgram:
    def __init__(self, executable: Executable, positions: Mapping[int, Sequence[int]]) -> None:
        """`positions` says where each host's devices are among the program's."""
        self._executable, self._positions = executable, positions

    def run(self, arguments: Mapping[int, Sequence[Part]]) -> Outcome:
        """Runs the program to its end. A shard that no host in `arguments` has is uncomputed."""
        executable, joined = self._executable, {}
        arrays: list[Any] = []
        for parameter, parts in enumerate(zip(*arguments.values(), strict=True)):
            spec, first = executable.parameters[parameter], parts[0]
            is_whole = isinstance(first, WholeArray) and all(part is first for part in parts)
            if is_whole and first.stored.spec.layout_id == spec.layout_id:
                arrays.append(first.stored.array)
                continue
            stored = self._join(parameter, dict(zip(arguments, parts, strict=True)))
            arrays.append(stored and stored.array)
            if stored and is_whole:
                first.stored = stored
            elif stored and not spec.donated:
                joined[parameter] = WholeArray(stored, executable.runner.read)
        runner = executable.runner
        if executable.is_dry or any(isinstance(array, Stack) for array in arrays):
            assert executable.specialize
            runner, arrays = executable.specialize(arrays)
        run = runner.start(arrays, True)
        token, results = runner.take_token(run), runner.take_results(run)
        runner.wait(token)
        return Outcome(
            [
                None if array is None else WholeArray(_Stored(array, spec), runner.read)
                for array, spec in zip(results, runner.results, strict=True)
            ],
            joined,
        )

    def _join(self, parameter: int, parts: Mapping[int, Part]) -> _Stored | None:
        """Copies the hosts' shards into one argument, or returns None if it is uncomputed."""
        spec = self._executable.parameters[parameter]
        shards: dict[int, Array] = {}
        held: dict[WholeArray, list[int]] = {}
        for host, part in parts.items():
            if part is None:
                return None
            if isinstance(part, WholeArray):
                held.setdefault(part, []).extend(self._positions[host])
            else:
                shards.update(zip(self._positions[host], part, strict=True))
        for whole, positions in held.items():
            shards.update(zip(positions, whole.shards(positions), strict=True))
        if (assembled := _assemble(shards, spec)) is None:
            return None
        values, stacking = assembled
        array = self._executable.import_array(parameter, [values.reshape(-1).view("B")], stacking)
        if isinstance(array, Stack):
            spec = dataclasses.replace(spec, tiling=array.tiling.native)
        return _Stored(array, spec)


def from_views(views: Sequence[_native.HostView], shape: hlo.Shape) -> list[Array]:
    """Returns dense shards as arrays. Those that share their memory get one and the same object."""
    dims, dtype = xla_cpu.as_array(shape)
    arrays: list[Array] = [np.ndarray(dims, dtype, memoryview(view)) for view in views]
    by_address: dict[int, Array] = {}
    return [by_address.setdefault(each.__array_interface__["data"][0], each) for each in arrays]


def _assemble(shards: Mapping[int, Array], spec: ArraySpec) -> tuple[Array, list[int]] | None:
    """Returns the values and the stacking for `import_array`, or None if a shard is missing."""
    (dims, dtype), (grid, tiles) = xla_cpu.as_array(spec.shape), _tiling(spec)
    if math.prod(dims) == 0:
        return np.empty(0, dtype), []
    by_tile: dict[int, dict[int, Array]] = {}
    for position, shard in shards.items():
        by_tile.setdefault(tiles[position], {})[id(shard)] = shard
    if all(_are_equal(*replicas.values()) for replicas in by_tile.values()):
        if len(by_tile) < math.prod(grid):
            return None
        whole = np.empty([count * length for count, length in zip(grid, dims, strict=True)], dtype)
        for tile, replicas in by_tile.items():
            whole[_index(grid, tile, dims)] = next(iter(replicas.values()))
        return whole, []
    if len(shards) < len(tiles):
        return None
    # Going by objects and not by values keeps the stacking the same from one step to the next.
    in_order = [shards[position] for position in range(len(tiles))]
    distinct = {id(shard): shard for shard in in_order}
    rows = {key: row for row, key in enumerate(distinct)}
    return np.stack([*distinct.values()]), [rows[id(shard)] for shard in in_order]


def _are_equal(first: Array, *others: Array) -> bool:
    """Compares bits, so that NaNs are equal and the two zeros are not."""
    bits = first.tobytes() if others else b""
    return all(other.tobytes() == bits for other in others)


def _tiling(spec: ArraySpec) -> tuple[list[int], list[int]]:
    assert spec.tiling
    return spec.tiling.grid, spec.tiling.tiles


def _index(grid: Sequence[int], tile: int, dims: Sequence[int]) -> tuple[Any, ...]:
    """Returns where a tile lies in its whole array, or in a stack, which has one more dimension."""
    if len(grid) > len(dims):
        return tile, ...
    index: list[slice] = []
    for count, length in zip(reversed(grid), reversed(dims), strict=True):
        tile, place = divmod(tile, count)
        index.append(slice(place * length, (place + 1) * length))
    return *reversed(index), ...
