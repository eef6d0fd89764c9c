#ifndef XLA_PLUGIN_PYTHON_PYTHON_PROGRAM_H_
#define XLA_PLUGIN_PYTHON_PYTHON_PROGRAM_H_

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/engine.h"

namespace pocketpod::python {

// Plugin memory as Python sees it: a read-only buffer of bytes that keeps its view alive.
struct HostView {
  View view;
  int64_t bytes;
};

// Wraps a pocketpod.engine.compiled_program.CompiledProgram for the runtime. Needs the GIL.
std::shared_ptr<const CompiledProgram> WrapProgram(Interpreter& python, Engine& engine,
                                                   const py::object& program);

// Returns the Python object behind `program`, which must come from WrapProgram. Needs the GIL.
py::handle ObjectOf(const CompiledProgram& program);

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_PYTHON_PROGRAM_H_
