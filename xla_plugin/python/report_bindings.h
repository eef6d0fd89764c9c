#ifndef XLA_PLUGIN_PYTHON_REPORT_BINDINGS_H_
#define XLA_PLUGIN_PYTHON_REPORT_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace pocketpod::python {

void AddReportFunctions(pybind11::module_& module);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_REPORT_BINDINGS_H_
