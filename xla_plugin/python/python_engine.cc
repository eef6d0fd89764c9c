#include "xla_plugin/python/python_engine.h"

#include <malloc.h>
#include <pybind11/stl.h>

#include <chrono>
#include <utility>
#include <vector>

#include "xla_plugin/python/python_program.h"
#include "xla_plugin/topology/serialization.h"

namespace pocketpod::python {
namespace {

// Trimming the heap takes milliseconds, which is little beside a compile that is this long.
constexpr auto kLongCompile = std::chrono::milliseconds(200);

std::string_view StableHlo(const ProgramSource& source) {
  if (source.format != "mlir") {
    throw Error(Code::kUnimplemented, "pocketpod compiles StableHLO, not the format ",
                Quote(source.format), ".");
  }
  return source.code;
}

thread_local bool allows_async_read = false;

}  // namespace

bool PythonEngine::CallerMayWaitLocked() const {
  return !allows_async_read && (PyGILState_Check() != 0 || engine_.interpreter().IsMainThread());
}

py::object PythonEngine::CallAllowingAsyncRead(const py::object& read, const py::object& array) {
  const bool before = std::exchange(allows_async_read, true);
  PyObject* result = PyObject_CallOneArg(read.ptr(), array.ptr());
  allows_async_read = before;
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::string PythonEngine::CallSite() {
  std::string site;
  engine_.interpreter().Call([&] { site = (*engine_).attr("call_site")().cast<std::string>(); });
  return site;
}

void PythonEngine::NoteCall(int stats_index, int64_t array_bytes,
                            const std::function<void()>& wait) {
  engine_.interpreter().Call(
      [&] { (*engine_).attr("note_call")(stats_index, array_bytes, py::cpp_function(wait)); });
}

std::string PythonEngine::Explain(const OutOfMemoryInfo& info) {
  std::string message;
  engine_.interpreter().Call([&] {
    const MemoryAccount& account = info.memory.account();
    const py::tuple figures = py::make_tuple(info.memory.device_id(), account.array_bytes(),
                                             account.limit().value_or(0), info.wanted);
    py::object explained;
    if (info.program != nullptr) {
      py::list arguments;
      for (const Buffer* buffer : info.arguments) {
        arguments.append(reinterpret_cast<uintptr_t>(buffer));
      }
      explained = (*engine_).attr("explain_program_out_of_memory")(figures, ObjectOf(*info.program),
                                                                   arguments);
    } else {
      const std::vector dims(info.shape->dims().begin(), info.shape->dims().end());
      explained =
          (*engine_).attr("explain_array_out_of_memory")(figures, info.shape->type().name(), dims);
    }
    message = explained.cast<std::string>();
  });
  return message;
}

std::string PythonEngine::Profile(const LaunchTrace& trace) {
  std::string xspace;
  engine_.interpreter().Call([&] {
    py::list executables;
    for (const auto& [program, device_ordinals] : trace.executables) {
      executables.append(py::make_tuple(ObjectOf(*program), device_ordinals));
    }
    py::list launches;
    for (const auto& [executable, slot, inputs] : trace.launches) {
      launches.append(
          py::make_tuple(executable, (slot->start.load() - trace.start).count(), inputs));
    }
    const std::chrono::nanoseconds start = trace.system_start.time_since_epoch();
    xspace =
        py::bytes((*engine_).attr("profile")(start.count(), executables, launches, trace.dropped));
  });
  return xspace;
}

void PythonEngine::AllowUncomputedRead(bool is_large, Reader reader) {
  engine_.interpreter().Call(
      [&] { (*engine_).attr("allow_uncomputed_read")(is_large, reader == Reader::kTransfer); });
}

std::shared_ptr<const CompiledProgram> PythonEngine::Compile(const ProgramSource& source,
                                                             const Topology& pod) {
  return Build("compile", StableHlo(source), source.compile_options, pod);
}

std::shared_ptr<const CompiledProgram> PythonEngine::CompileOnly(const ProgramSource& source,
                                                                 const Topology& pod) {
  return Build("compile_only", StableHlo(source), source.compile_options, pod);
}

std::shared_ptr<const CompiledProgram> PythonEngine::Deserialize(std::string_view bytes,
                                                                 std::string_view compile_options,
                                                                 const Topology& pod) {
  return Build("deserialize", bytes, compile_options, pod);
}

std::shared_ptr<const CompiledProgram> PythonEngine::Build(const char* method,
                                                           std::string_view bytes,
                                                           std::string_view compile_options,
                                                           const Topology& pod) {
  std::shared_ptr<const CompiledProgram> program;
  Interpreter& python = engine_.interpreter();
  const auto start = std::chrono::steady_clock::now();
  python.Call([&] {
    program = WrapProgram(python, *this,
                          (*engine_).attr(method)(py::bytes(bytes), py::bytes(compile_options),
                                                  SerializeTopology(pod.spec())));
  });
  // What XLA's compiler threads have freed stays in arenas of their own, which no array ever uses.
  if (std::chrono::steady_clock::now() - start > kLongCompile) malloc_trim(0);
  return program;
}

}  // namespace pocketpod::python
