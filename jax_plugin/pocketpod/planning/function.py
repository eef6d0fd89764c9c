"""Defines `pocketpod.plan`, which plans for a function on compile-only devices."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc

from pocketpod import config
from pocketpod.config import SettingError
from pocketpod.inspection import analyze
from pocketpod.planning import folders, measurement, meshes, progress, result
from pocketpod.planning.measurement import Measurement
from pocketpod.planning.pods import Pod
from pocketpod.planning.ranking import Ranker
from pocketpod.planning.result import Plan
from pocketpod.planning.space import Point, Space, refuse_too_many
from pocketpod.planning.sweep import Sweep, Trial
from pocketpod.report import document, files
from pocketpod.report.step import observations

_MESH = "mesh"


def plan(
    build: Callable[..., Any],
    topologies: str | Iterable[str],
    vary: Mapping[str, Iterable[Any]] | None = None,
    *,
    slices: int | Iterable[int] = 1,
    largest: Mapping[str, Iterable[int]] | None = None,
    mesh_axes: Sequence[str] | None = None,
    allow_split_physical_axes: bool = False,
    work: str | float | None = None,
    price: float | str | Mapping[str, float] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Plan:
    """Ranks pods and settings for a function by the work that it would do a second.

    Nothing runs, and pocketpod need not be selected. A candidate that does not fit or that raises
    becomes a row with its cause. After Ctrl-C, the candidates that are done are returned.

    Args:
        build: is called as `build(devices, **values)` with a pod's compile-only devices, and
            returns the step, lowered for them.
        topologies: the names of slices, or ranges of them such as "v6e-16..256".
        vary: the values to try for each keyword of `build`.
        slices: the number of slices, or several numbers to try.
        largest: one more keyword of `build`, and its whole numbers. For each combination, the
            largest that fits is found in a few tries.
        mesh_axes: the names of a mesh's axes. With them, `build` also gets the keyword `mesh`, once
            with each mesh that the pod can form. The first axis spans the slices.
        allow_split_physical_axes: whether those meshes may divide an axis of the torus, as in
            `mesh_utils.create_device_mesh`.
        work: the work of a step, as a product such as "batch*devices*8192". The default is 1.
        price: what a chip costs for an hour, or that by the chip's name, as in {"v6e": 2.7}.
        report: a folder for plan.json, plan.html and each candidate's report.

    Returns:
        The candidates, the best first.

    Raises:
        SettingError: for an argument that is not valid, names that do not match the keywords of
            `build`, or more than 10,000 candidates.

    Example:
        >>> def build(devices, mesh, rows):
        ...     sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
        ...     x = jax.ShapeDtypeStruct((rows, 8192), jnp.bfloat16, sharding=sharding)
        ...     return jax.jit(lambda x: x.T @ x).lower(x)
        >>> result = pocketpod.plan(build, "v5e-16", {"rows": [4096]}, mesh_axes=("x", "y"))
        >>> result.best.outcome
        'fits'
    """
    axes = _listed(mesh_axes or ())
    _check_types(vary, largest, axes)
    varied = {name: _listed(values) for name, values in (vary or {}).items()}
    refuse_too_many(len(slices := _listed(slices)))
    counts = [*dict.fromkeys(map(_whole_number, slices))]
    space = Space.of(map(str, _listed(topologies)), counts, varied, largest or {})
    _check_keywords(build, [*space.names, *[_MESH] * bool(axes)])
    ranker = Ranker.of(space, work, price)
    folder = None if report is None else config.parse("report", report, "report")
    if folder:
        result.prepare_folder(folder)
    builder = _Builder(build, axes, allow_split_physical_axes, folder)
    sweep = Sweep(space, builder.points(space))
    try:
        with progress.shown(sweep) as show:
            while trial := sweep.take():
                show([trial])
                sweep.record(trial, builder.measure(trial))
    except KeyboardInterrupt:
        print("pocketpod: The plan was interrupted, and has only what is done.", file=sys.stderr)
    ranking = ranker.rank(sweep)
    if folder:
        result.write(ranking, folder)
    return Plan(ranking)


class _Builder:
    """Calls the user's function for each trial, and analyses what it returns."""

    def __init__(
        self, build: Callable[..., Any], axes: Sequence[str], split: bool, folder: Path | None
    ) -> None:
        if len(set(axes)) < len(axes):
            raise SettingError(f"mesh_axes={axes!r:.100} has a name twice.")
        self._build, self._axes, self._split, self._folder = build, axes, split, folder
        self._devices_of = functools.lru_cache(maxsize=1)(_compile_only_devices)

    def points(self, space: Space) -> list[Point]:
        """Returns the space's points, each with the sizes of every mesh if there are axes."""
        if not self._axes:
            return [*space.points()]
        shapes_of = functools.cache(lambda pod: [*self._mesh_sizes(pod)])
        points: list[Point] = []
        for point in space.points():
            points += (point.with_value(_MESH, sizes) for sizes in shapes_of(point.pod))
            refuse_too_many(len(points))
        return points

    def measure(self, trial: Trial) -> Measurement:
        point, values = trial.point, {**trial.point.values}
        try:
            if self._axes:
                values[_MESH] = self._mesh(point.pod, values[_MESH])
            program = analyze(self._build([*self._devices_of(point.pod)], **values)).to_dict()
        except (Exception, SystemExit) as error:  # A parser of settings may exit.
            return _failure(error)
        measured = measurement.of_step(program, point.pod)
        if self._folder is None:
            return measured
        combination = folders.of_combination(trial.combination.point, str(trial.combination.number))
        folder = folders.of_run(combination, trial.value, trial.combination.searched)
        try:
            files.write(_as_report(program, point), self._folder / folder)
        except OSError:  # The result is still good, and writing the plan will name the cause.
            return measured
        return dataclasses.replace(measured, report=str(folder))

    def _mesh_sizes(self, pod: Pod) -> Iterator[dict[str, int]]:
        for i, (first, *rest) in enumerate(
            meshes.shapes(pod.devices // pod.slices, len(self._axes))
        ):
            refuse_too_many(i + 1)
            sizes = dict(zip(self._axes, (first * pod.slices, *rest), strict=True))
            if self._mesh(pod, sizes) is not None:
                yield sizes

    def _mesh(self, pod: Pod, sizes: Any) -> jax.sharding.Mesh | None:
        first, *rest = sizes.values()
        shape, devices = (first // pod.slices, *rest), self._devices_of(pod)
        return meshes.form(shape, self._axes, devices, pod.slices, split=self._split)


def _compile_only_devices(pod: Pod) -> list[Any]:
    return [*get_topology_desc(pod.topology, config.PLATFORM, num_slices=pod.slices).devices]


def _failure(error: BaseException) -> Measurement:
    """A function that compiles the step itself gets the compiler's refusal as an error."""
    cause = "".join(traceback.format_exception_only(error)).strip()
    if "Ran out of memory in memory space hbm" in cause:
        return Measurement("too-big", cause.partition("RESOURCE_EXHAUSTED: ")[2])
    return measurement.raised(cause, observations.source_of(error))


def _as_report(program: document.Document, point: Point) -> document.Document:
    settings = config.load({"topology": point.pod.topology, "slices": point.pod.slices})
    return document.empty(settings, point.label.split()) | {
        "outcome": "finished",
        "hbm_limit_bytes": program["memory"]["limit_bytes"],
        "programs": [program | {"id": "", "calls": 0, "source": ""}],
        "findings": program["findings"],
    }


def _check_types(vary: object, largest: object, axes: Sequence[object]) -> None:
    for keyword, given in {"vary": vary, "largest": largest}.items():
        if not isinstance(given, Mapping | None):
            raise SettingError(
                f"{keyword} takes a dict of names and their values, such as "
                f"{{'batch': range(1, 9)}}, and got {given!r:.100}."
            )
    if wrong := [each for each in axes if not isinstance(each, str)]:
        raise SettingError(f"mesh_axes takes only the axes' names, and got {wrong[0]!r:.100}.")


def _check_keywords(build: Callable[..., Any], names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise SettingError("With mesh_axes, the name mesh is taken. Give the value another name.")
    if not callable(build):
        raise SettingError(f"build must be a function, and is a {type(build).__name__}.")
    try:
        with contextlib.suppress(ValueError):  # Not every callable has a signature.
            inspect.signature(build).bind([], **dict.fromkeys(names))
    except TypeError as error:
        call = ", ".join(["devices", *(f"{name}=..." for name in names)])
        raise SettingError(f"The function cannot be called as build({call}): {error}.") from None


def _listed(values: Any) -> Sequence[Any]:
    """Takes a single value for a list of one. A range stays one, since it may be very long."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    return values if isinstance(values, range) else [*values]


def _whole_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise SettingError(f"slices takes whole numbers, and got {value!r:.100}.") from None
