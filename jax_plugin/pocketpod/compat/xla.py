"""What the engine needs of jaxlib: XLA:CPU's compiler, its executables and its arrays."""

import functools
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import jax
import jaxlib._hlo as _hlo
import jaxlib.version
import numpy as np
import numpy.typing as npt
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo, sdy

import pocketpod
from pocketpod.compat import miscompiles
from pocketpod.compat.registry import Client

CompileOptions: TypeAlias = _jax.CompileOptions
Device: TypeAlias = _jax.Device
Executable: TypeAlias = _jax.LoadedExecutable
Module: TypeAlias = ir.Module

JAXLIB_VERSION: str = jaxlib.version.__version__

IMPLIED_MEMBER = "pocketpod.implied"
"""This attribute marks the members of a sharding group that are derivatives, and pin nothing."""
_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (jax, pocketpod))

collect_garbage = _jax.collect_garbage
load_lapack: Callable[[], None] = linalg.initialize_lapack

# These steps follow the start of a run. None is Python code, so Ctrl-C cannot land between them.
take_token = _jax.ExecuteResults.consume_token
is_ready = xla_client.ArrayImpl.is_ready
wait = operator.methodcaller("block_until_ready")


def dialect_versions() -> dict[str, list[int]]:
    """Returns the plugin attributes that keep jaxlib from downgrading a module's dialects."""
    sdy_version = sdy.get_version_from_compatibility_requirement(sdy.CompatibilityRequirement.NONE)
    versions = {
        "stablehlo_current_version": hlo.get_current_version(),
        "stablehlo_minimum_version": hlo.get_minimum_version(),
        "sdy_current_version": sdy_version,
    }
    return {name: [int(n) for n in version.split(".")] for name, version in versions.items()}


def make_client(devices: int) -> Client:
    """Returns a private CPU client, whose arrays do not show in `jax.live_arrays("cpu")`."""
    client: Client = xla_client.make_cpu_client(num_devices=devices)
    return client


def is_lapack(target: str) -> bool:
    """Returns whether a custom call's target is one of the cpu backend's LAPACK kernels."""
    return target.startswith("lapack_")


def approx_top_k_bins(
    length: int, rank: int, k: int, recall_target: float, length_override: int
) -> tuple[int, int]:
    """Returns how many candidates a TPU's approximate top-k keeps, and log2 of a bin's size."""
    bins, log2_size = _jax.approx_top_k_reduction_output_size(
        length, rank, k, recall_target, False, length_override
    )
    return bins, log2_size


def parse_module(code: bytes) -> Module:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module: Module = _jax.mlir.deserialize_portable_artifact(code, context)
    return module


def serialize_module(module: Module) -> bytes:
    """Returns the portable artifact that jaxlib would hand to the plugin."""
    version = hlo.get_current_version()
    return bytes(_jax.mlir.serialize_portable_artifact(module, version, True))


def copy_module(module: Module) -> Module:
    return ir.Module.parse(to_bytecode(module), module.context)


def to_bytecode(module: Module) -> bytes:
    return mlir.module_to_bytecode(module)


def from_bytecode(bytecode: bytes) -> Module:
    """Parses a module into an MLIR context of its own."""
    return ir.Module.parse(bytecode, mlir.make_ir_context())


def to_stablehlo(hlo_module: bytes) -> Module:
    return from_bytecode(_jax.mlir.hlo_to_stablehlo(hlo_module))


def module_name(module: Module) -> str:
    attributes = module.operation.attributes
    return ir.StringAttr(attributes["sym_name"]).value if "sym_name" in attributes else "main"


def rename_module(module: Module, name: str) -> None:
    module.operation.attributes["sym_name"] = ir.StringAttr.get(name, module.context)


def module_text(module: Module) -> bytes:
    """Returns the module's text without its source locations."""
    text: Any = module.operation.get_asm(binary=True, enable_debug_info=False)
    return bytes(text)


def main_ops(module: Module) -> Iterable[Any]:
    ops: Iterable[Any] = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0].operations
    return ops


def user_frames() -> Iterator[tuple[str, int]]:
    """Yields this thread's frames that are neither JAX's nor ours, the innermost first."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and not path.startswith("<frozen"):
            yield path, line


def user_line() -> tuple[str, int] | None:
    return next(user_frames(), None)


def user_source() -> str:
    """Returns the user's current line, such as "train.py:41", or an empty string."""
    line = user_line()
    return f"{line[0]}:{line[1]}" if line else ""


class Signature(NamedTuple):
    """One of main's parameters or results, as JAX has annotated it."""

    dims: tuple[int, ...]
    memory_kind: str
    name: str
    """A result's path in its pytree. It is empty for a parameter."""


def signature(module: Module) -> tuple[list[Signature], list[Signature]]:
    main = ir.SymbolTable(module.operation)["main"].attributes
    types = ir.FunctionType(ir.TypeAttr(main["function_type"]).value)

    def one(type_: Any, attributes: Any) -> Signature:
        def text(key: str, default: str) -> str:
            return ir.StringAttr(attributes[key]).value if key in attributes else default

        dims = tuple(getattr(type_, "shape", ()))
        return Signature(dims, text("mhlo.memory_kind", "device"), text("jax.result_info", ""))

    def annotated(listed: Iterable[Any], key: str) -> list[Signature]:
        attributes = map(ir.DictAttr, ir.ArrayAttr(main[key])) if key in main else repeat({})
        return [*map(one, listed, attributes)]

    return annotated(types.inputs, "arg_attrs"), annotated(types.results, "res_attrs")


def assign_devices(options: CompileOptions, ids: Sequence[int]) -> None:
    shape = (options.num_replicas, options.num_partitions)
    options.device_assignment = _jax.DeviceAssignment.create(np.array(ids, np.int32).reshape(shape))
    options.compile_portable_executable = False


def for_one_device(serialized: bytes, device: Device) -> CompileOptions:
    """Returns the user's options, changed for a program that is not to be partitioned."""
    options = CompileOptions.ParseFromString(serialized)
    options.num_partitions = 1
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_auto_spmd_partitioning = False
    build.use_shardy_partitioner = False
    build.allow_spmd_sharding_propagation_to_parameters = [False]
    build.allow_spmd_sharding_propagation_to_output = [False]
    assign_devices(options, [device.id])
    return options


def parse_sharding(text: bytes) -> bytes:
    """Converts a sharding in HLO's notation to a serialized OpSharding."""
    return bytes(xla_client.HloSharding.from_string(text.decode()).to_proto().SerializeToString())


def sharding_text(op_sharding: bytes) -> str:
    """Converts a serialized OpSharding to HLO's notation."""
    return str(_hlo_sharding(op_sharding))


def _hlo_sharding(op_sharding: bytes) -> xla_client.HloSharding:
    proto = xla_client.OpSharding()
    proto.ParseFromString(op_sharding)
    return xla_client.HloSharding.from_proto(proto)


def is_replicated(op_sharding: bytes) -> bool:
    return bool(_hlo_sharding(op_sharding).is_replicated())


def tile_assignment(op_sharding: bytes) -> npt.NDArray[Any] | None:
    """Returns the devices on a grid with an axis for each dimension, and more for replicas."""
    sharding = _hlo_sharding(op_sharding)
    if not sharding.is_tiled():
        return None
    return np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())


def compile_module(
    module: Module,
    devices: Sequence[Device],
    options: CompileOptions,
    callbacks: Sequence[Any] = (),
) -> Executable:
    """Compiles with XLA:CPU. This adds the workarounds for its bugs to `options`."""
    options.env_option_overrides = miscompiles.with_workarounds(options.env_option_overrides)
    client, device_list = devices[0].client, _jax.DeviceList(tuple(devices))
    if callbacks:
        return client.compile_and_load(module, device_list, options, list(callbacks))
    return client.compile_and_load(module, device_list, options)


def compile_identity(
    dims: Sequence[int],
    dtype: np.dtype[Any],
    minor_to_major: Sequence[int],
    devices: Sequence[Device],
) -> Executable:
    """Compiles a program in which each device returns its row-major argument in another layout."""
    layout = f'mhlo.layout_mode = "{{{",".join(map(str, minor_to_major))}}}"'
    with mlir.make_ir_context(), ir.Location.unknown():
        tensor = ir.RankedTensorType.get(dims, mlir.dtype_to_ir_type(dtype))
        module = ir.Module.parse(
            f"func.func @main(%x: {tensor}) -> ({tensor} {{{layout}}}) {{ return %x : {tensor} }}"
        )
    return _compile_replicated(module, devices)


def compile_warmup_all_reduce(
    groups: Sequence[Sequence[int]], devices: Sequence[Device]
) -> Executable:
    """Compiles a program with one all-reduce over these groups, which makes Gloo connect them."""
    width = max(map(len, groups))
    padded = [[*group, *[-1] * (width - len(group))] for group in groups]
    listed = f"dense<{padded}> : tensor<{len(groups)}x{width}xi64>"
    text = f"""
      func.func @main() -> tensor<ui32> {{
        %own = stablehlo.replica_id : tensor<ui32>
        %all = "stablehlo.all_reduce"(%own) ({{
          ^add(%a: tensor<ui32>, %b: tensor<ui32>):
            %sum = stablehlo.add %a, %b : tensor<ui32>
            stablehlo.return %sum : tensor<ui32>
        }}) {{replica_groups = {listed}}} : (tensor<ui32>) -> tensor<ui32>
        return %all : tensor<ui32>
      }}"""
    return _compile_replicated(ir.Module.parse(text, mlir.make_ir_context()), devices)


def _compile_replicated(module: Module, devices: Sequence[Device]) -> Executable:
    options = CompileOptions()
    options.num_replicas = len(devices)
    assign_devices(options, [device.id for device in devices])
    return compile_module(module, devices, options)


def load_executable(
    binary: bytes, devices: Sequence[Device], options: CompileOptions
) -> Executable:
    return devices[0].client.deserialize_executable(
        binary, _jax.DeviceList(tuple(devices)), options
    )


def optimized_hlo(executable: Executable) -> bytes:
    return bytes(executable.hlo_modules()[0].as_serialized_hlo_module_proto())


def hlo_costs(client: Client, hlo_module: bytes) -> dict[str, float]:
    module = _hlo.HloModule.from_serialized_hlo_module_proto(hlo_module)
    return dict(_jax.hlo_module_cost_analysis(client, module))


@functools.lru_cache(maxsize=4096)
def _joined_type(
    dims: tuple[int, ...], dtype: np.dtype[Any], devices: tuple[Device, ...]
) -> tuple[core.ShapedArray, jax.sharding.Sharding]:
    """Returns the type and sharding of an array that joins each device's shard along axis 0.

    Scalars can only be labelled replicated, although their shards may differ.
    """
    if len(devices) == 1:
        return core.ShapedArray(dims, dtype), sharding_impls.SingleDeviceSharding(devices[0])
    if not dims:
        return core.ShapedArray((), dtype), sharding_impls.GSPMDSharding.get_replicated(devices)
    tiles = xla_client.HloSharding.iota_tile([len(devices)] + [1] * (len(dims) - 1))
    joined = (dims[0] * len(devices), *dims[1:])
    return core.ShapedArray(joined, dtype), sharding_impls.GSPMDSharding(devices, tiles)


def upload(
    shards: Sequence[npt.NDArray[Any]], devices: tuple[Device, ...], *, copy: bool = False
) -> jax.Array:
    """Returns one array of `shards`, which it reads in place if they are dense and aligned.

    There is a shard for each of `devices` that is this process's. With `copy`, the array gets
    memory of its own, which a program can overwrite if it is donated.
    """
    aval, sharding = _joined_type(shards[0].shape, shards[0].dtype, devices)
    local = sharding._addressable_device_assignment
    array: Any
    if len(devices) > 1 and not aval.shape:
        # For an array that is labelled replicated, jaxlib would send the first shard everywhere.
        pairs = zip(shards, local, strict=True)
        singles = [upload([shard], (device,), copy=copy) for shard, device in pairs]
        array = xla_client.ArrayImpl(aval, sharding, singles, committed=True, _skip_checks=True)
    else:
        choices = _jax.HostBufferSemantics
        semantics = choices.IMMUTABLE_ONLY_DURING_CALL if copy else choices.ZERO_COPY
        with jax.transfer_guard_host_to_device("allow"):
            array = _jax.batched_device_put(
                aval,
                sharding,
                shards,
                local,
                host_buffer_semantics=semantics,
                force_copy=copy,
                enable_x64=True,
            )
    return array  # type: ignore[no-any-return]


def read(array: Any, shard: int) -> tuple[npt.NDArray[Any], bool]:
    """Returns one shard of a ready array, and whether it had to be copied."""
    with jax.transfer_guard_device_to_host("allow"):
        values, copied = array._arrays[shard]._single_device_array_to_np_array_did_copy()
    return values, copied


def starter(
    executable: Executable, devices: Sequence[Device]
) -> Callable[[list[jax.Array], bool], object]:
    start: Callable[..., object] = executable.execute_sharded
    if all(device.process_index == device.client.process_index() for device in devices):
        return start
    # In jaxlib 0.12, Gloo pairs up messages by this id. jaxlib would derive it from the program's
    # name and source paths, and hosts on which those differ would wait for each other for ever.
    return functools.partial(start, launch_id=1)


def result_taker(
    results: Sequence[tuple[tuple[int, ...], np.dtype[Any]]], devices: tuple[Device, ...]
) -> Callable[[Any], list[jax.Array]]:
    """Returns a function that takes a run's results, each as one array for all devices.

    Splitting them into shards would double the cost of a call.
    """
    # jaxlib 0.10.2 has this argument, and 0.12.2 does not.
    unchecked = (True,) if "_skip_checks" in (_jax.array_result_handler.__doc__ or "") else ()
    handlers = [
        _jax.array_result_handler(*_joined_type(dims, dtype, devices), True, *unchecked)
        for dims, dtype in results
    ]
    return operator.methodcaller("consume_with_handlers", handlers)
