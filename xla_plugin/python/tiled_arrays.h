// Makes JAX's arrays whose shards are the tiles of one whole. _native.pyi documents the functions.

#ifndef XLA_PLUGIN_PYTHON_TILED_ARRAYS_H_
#define XLA_PLUGIN_PYTHON_TILED_ARRAYS_H_

#include <pybind11/pybind11.h>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/allocator.h"

namespace pocketpod::python {

py::object UploadTiles(Allocator& allocator, const py::sequence& shards, py::handle described,
                       const py::function& put);

py::object SplitArray(const py::function& is_ready, int slices, py::handle described,
                      const py::function& put);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_TILED_ARRAYS_H_
