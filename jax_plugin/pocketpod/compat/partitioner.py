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


class _CaptureTransform:
    """An XLA transform that takes the partitioned module out of a compile, and then stops it.

    It sees every compile in the process, so it knows its own by unique module names.
    """

    def __init__(self) -> None:
        self._serial_numbers = itertools.count()
        self._captured: dict[str, bytes] = {}
        # Another thread's compile may be the last to hold the hook, and jaxlib then drops that
        # reference without the GIL.
        _native.make_immortal(self)

    def __call__(self, hlo_module: bytes) -> None:
        name = hlo.message("HloModuleProto").FromString(hlo_module).name
        if name in self._captured:
            self._captured[name] = hlo_module
            # Loading a program whose partitions are all on one device would abort the process.
            raise InterruptedError("stopped before code generation")

    def capture(self, module: xla.Module, device: xla.Device, options: xla.CompileOptions) -> bytes:
        own_name, name = xla.module_name(module), f"pocketpod_view_{next(self._serial_numbers)}_"
        xla.rename_module(module, name)
        self._captured[name] = b""
        _xla.register_xla_transform(name, _BEFORE_SCHEDULING, self)
        try:
            xla.compile_module(module, [device], options)
        except jax.errors.JaxRuntimeError:
            if not self._captured[name]:
                raise
        finally:
            _xla.clear_xla_transform(name, _BEFORE_SCHEDULING)
            captured = self._captured.pop(name)
            xla.rename_module(module, own_name)
        return captured


_transform = _CaptureTransform()


def partition(module: xla.Module, device: xla.Device, options: xla.CompileOptions) -> bytes:
    """Returns a serialized HloModuleProto. `options` may put many partitions on the one device."""
    debug = options.executable_build_options.debug_options
    disabled = (debug.xla_disable_hlo_passes, *_FOR_A_CPU)
    debug.xla_disable_hlo_passes = ",".join(filter(None, disabled))
    return _transform.capture(module, device, options)
