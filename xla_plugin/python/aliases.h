// Aliases memory between arrays of the pod and of the cpu backend. Neither side writes to it.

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

// Calls `is_ready`, waits for each buffer that it queries, and returns their row-major values by
// device id.
std::map<int, HostView> ViewBuffers(Runtime& runtime, const py::function& is_ready);

// Returns `put()`, during which an upload from the i-th of `markers` aliases the i-th of `arrays`.
py::object RedirectUploads(Interpreter& python, const std::vector<py::array>& arrays,
                           const std::string& element_type, const py::array& markers,
                           const py::function& put);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_ALIASES_H_
