"""Runs XLA's partitioner, which jaxlib offers only as a part of compiling for a CPU."""

import itertools

import jax
import jaxlib._xla as _xla

from pocketpod import _native, hlo
from pocketpod.compat import xla

# These passes and pipelines shape a program for a CPU: they widen bfloat16, expand, fuse and lay
# out ops, and forget what is meant for host memory.
_FOR_A_CPU = (
    "HLO passes through layout assignment",
    "after layout assignment",
    "copy-insertion",
    "cpu-all-reduce-combiner",
    "cpu-parallel-task-assigner",
    "dot-library-passes",
    "fusion",
    "fusion-wrapper",
    "hlo normalization",
    "reshape-decomposer",
    "simplification after layout assignment",
    "small-while-loop-hoisting",
    "strip-memory-placement-annotations",
)
_BEFORE_SCHEDULING = 0


class _Catcher:
    """A hook that stops some compiles. It sees all of the process's, so it goes by unique names."""

    def __init__(self) -> None:
        self._serial_numbers = itertools.count()
        self._caught: dict[str, bytes] = {}
        # Another thread's compile may be the last to hold the hook, and jaxlib then drops that
        # reference without the GIL.
        _native.make_immortal(self)

    def __call__(self, hlo_module: bytes) -> None:
        name = hlo.message("HloModuleProto").FromString(hlo_module).name
        if name in self._caught:
            self._caught[name] = hlo_module
            # Loading a program whose partitions are all on one device would abort the process.
            raise InterruptedError("stopped before code generation")

    def catch(self, module: xla.Module, device: xla.Device, options: xla.CompileOptions) -> bytes:
        own_name, name = xla.module_name(module), f"pocketpod_view_{next(self._serial_numbers)}_"
        xla.rename_module(module, name)
        self._caught[name] = b""
        _xla.register_xla_transform(name, _BEFORE_SCHEDULING, self)
        try:
            xla.compile_module(module, [device], options)
        except jax.errors.JaxRuntimeError:
            if not self._caught[name]:
                raise
        finally:
            _xla.clear_xla_transform(name, _BEFORE_SCHEDULING)
            caught = self._caught.pop(name)
            xla.rename_module(module, own_name)
        return caught


_catcher = _Catcher()


def partition(module: xla.Module, device: xla.Device, options: xla.CompileOptions) -> bytes:
    """A serialized HloModuleProto. `options` may put any number of partitions on `device`."""
    debug = options.executable_build_options.debug_options
    disabled = (debug.xla_disable_hlo_passes, *_FOR_A_CPU)
    debug.xla_disable_hlo_passes = ",".join(filter(None, disabled))
    return _catcher.catch(module, device, options)
