"""Links an outline's partitioned functions into the one HLO module that each device runs."""

import itertools
from collections.abc import Sequence

from pocketpod import hlo
from pocketpod.compat import xla
from pocketpod.compiler.outlining.outline import Function, Outline


def link(outline: Outline, partitioned: Sequence[bytes]) -> bytes | None:
    """Returns a serialized HloModuleProto, given one for each of the outline's functions.

    Returns None if a function shards a key or a scalar, since that would propagate to the others.
    """
    parts = [hlo.message("HloModuleProto").FromString(each) for each in partitioned]
    if not all(map(_has_replicated_keys, outline.functions, parts)):
        return None
    module = hlo.message("HloModuleProto").FromString(partitioned[0])
    parameters = [each for each in hlo.entry(parts[0]).instructions if each.opcode == "parameter"]
    parameters.sort(key=lambda each: each.parameter_number)
    for field in ("computations", "stack_frame_index", "spmd_output_sharding"):
        module.ClearField(field)
    callees = [_append(module, part) for part in parts]

    entry = _Entry(module)
    values = [entry.add("parameter", each.shape, like=each) for each in parameters]
    shardings: dict[int, hlo.Message] = {}
    origins = [*map(_origin, callees)]
    outputs = [_elements(part.spmd_output_sharding) for part in parts]
    for call in outline.calls:
        callee, operands = callees[call.function], [values[i] for i in call.inputs]
        made = entry.add("call", callee.program_shape.result, operands, origins[call.function])
        made.called_computation_ids.append(callee.id)
        made.frontend_attributes.map[hlo.OUTLINED] = "true"
        for i, shape in enumerate(made.shape.tuple_shapes):
            values.append(entry.add("get-tuple-element", shape, [made]))
            values[-1].tuple_index = i
        if not hlo.is_tuple(made.shape):
            values.append(made)
        shardings.update(zip(call.outputs, outputs[call.function], strict=False))

    entry.finish([values[i] for i in outline.results], callees[0].program_shape)
    if parts[0].HasField("spmd_output_sharding"):
        module.spmd_output_sharding.type = module.spmd_output_sharding.TUPLE
        module.spmd_output_sharding.tuple_shardings.extend(shardings[i] for i in outline.results)
    return bytes(module.SerializeToString())


def _has_replicated_keys(function: Function, part: hlo.Message) -> bool:
    outputs = zip(function.positions, _elements(part.spmd_output_sharding), strict=False)
    keys = [*part.spmd_parameters_shardings, *(each for at, each in outputs if at is None)]
    return all(map(xla.is_replicated, {each.SerializeToString() for each in keys}))


class _Entry:
    """Builds a module's entry computation."""

    def __init__(self, module: hlo.Message) -> None:
        self._module = module
        self._computation = module.computations.add(name="main", id=len(module.computations) + 1)
        self._ids = itertools.count(hlo.unique_id(self._computation.id, 1))

    def add(
        self,
        opcode: str,
        shape: hlo.Message,
        operands: Sequence[hlo.Message] = (),
        like: hlo.Message = None,
    ) -> hlo.Message:
        """Adds an instruction, which takes its metadata and its parameter number from `like`."""
        number = next(self._ids)
        added = self._computation.instructions.add(
            name=f"{opcode}.{hlo.local_id(number)}",
            id=number,
            opcode=opcode,
            shape=shape,
            operand_ids=[each.id for each in operands],
        )
        if like is not None:
            added.metadata.CopyFrom(like.metadata)
            added.parameter_number = like.parameter_number
        return added

    def finish(self, results: Sequence[hlo.Message], prologue_shape: hlo.Message) -> None:
        module, computation = self._module, self._computation
        shape = hlo.tuple_shape(each.shape for each in results)
        computation.root_id = self.add("tuple", shape, results).id
        computation.program_shape.CopyFrom(prologue_shape)
        computation.program_shape.result.CopyFrom(shape)
        module.host_program_shape.result.CopyFrom(shape)
        module.entry_computation_id, module.entry_computation_name = computation.id, "main"


def _append(module: hlo.Message, part: hlo.Message) -> hlo.Message:
    """Copies a part's computations into the module, and returns the copy of its entry."""
    frames, first = _append_frames(module, part), len(module.computations)
    ids = {each.id: first + 1 + i for i, each in enumerate(part.computations)}
    module.computations.extend(part.computations)
    for computation in module.computations[first:]:
        own = computation.id = ids[computation.id]
        computation.name = f"{computation.name}_{own}"
        computation.root_id = hlo.unique_id(own, computation.root_id)
        for each in computation.instructions:
            each.name, each.id = f"{each.name}_{own}", hlo.unique_id(own, each.id)
            for listed in filter(None, (each.operand_ids, each.control_predecessor_ids)):
                listed[:] = [hlo.unique_id(own, i) for i in listed]
            if called := each.called_computation_ids:
                called[:] = [ids[i] for i in called]
            if each.metadata.stack_frame_id:
                each.metadata.stack_frame_id += frames
    return module.computations[ids[part.entry_computation_id] - 1]


def _append_frames(module: hlo.Message, part: hlo.Message) -> int:
    """Copies a part's table of stack frames, and returns what that has added to their ids."""
    table, own = module.stack_frame_index, part.stack_frame_index
    frames = len(table.stack_frames)
    for frame in own.stack_frames:
        table.stack_frames.add(
            file_location_id=frame.file_location_id + len(table.file_locations),
            parent_frame_id=frame.parent_frame_id and frame.parent_frame_id + frames,
        )
    for location in own.file_locations:
        table.file_locations.append(location)
        table.file_locations[-1].file_name_id += len(table.file_names)
        table.file_locations[-1].function_name_id += len(table.function_names)
    table.file_names.extend(own.file_names)
    table.function_names.extend(own.function_names)
    return frames


def _origin(computation: hlo.Message) -> hlo.Message:
    """Returns the last instruction that has a source line, if any has."""
    located = (each for each in reversed(computation.instructions) if each.metadata.stack_frame_id)
    return next(located, None)


def _elements(sharding: hlo.Message) -> Sequence[hlo.Message]:
    return [*sharding.tuple_shardings] if sharding.type == sharding.TUPLE else [sharding]
