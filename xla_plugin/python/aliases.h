// Arrays of the pod and of the cpu backend that are the same memory. Neither side writes to it.

#ifndef XLA_PLUGIN_PYTHON_ALIASES_H_
#define XLA_PLUGIN_PYTHON_ALIASES_H_

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <map>
#include <string>
#include <vector>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/python/python_program.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod::python {

// The row-major values of each buffer that `is_ready` asks, once they are there, by device id.
std::map<int, HostView> ViewBuffers(Runtime& runtime, const py::function& is_ready);

// Calls `put`, whose uploads from the `marks` of an ScopedUploadRedirect become windows onto
// `pieces`.
py::object RedirectUploads(Interpreter& python, const std::vector<py::array>& arrays,
                           const std::string& element_type, const py::array& markers,
                           const py::function& put);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_ALIASES_H_
