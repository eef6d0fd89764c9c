#ifndef XLA_PLUGIN_PYTHON_PYTHON_ENGINE_H_
#define XLA_PLUGIN_PYTHON_PYTHON_ENGINE_H_

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/engine.h"

namespace pocketpod::python {

// An Engine that forwards its calls to a pocketpod.engine.Engine.
class PythonEngine : public Engine {
 public:
  PythonEngine(Interpreter& interpreter, py::object engine)
      : engine_(interpreter, std::move(engine)) {}

  std::shared_ptr<const CompiledProgram> Compile(const ProgramSource& source,
                                                 const Topology& pod) override;
  std::shared_ptr<const CompiledProgram> CompileOnly(const ProgramSource& source,
                                                     const Topology& pod) override;
  std::shared_ptr<const CompiledProgram> Deserialize(std::string_view bytes,
                                                     std::string_view compile_options,
                                                     const Topology& pod) override;
  std::string CallSite() override;
  void NoteCall(int stats_index, int64_t array_bytes, const std::function<void()>& wait) override;
  std::string Explain(const OutOfMemoryInfo& info) override;
  std::string Profile(const LaunchTrace& trace) override;
  void AllowUncomputedRead(bool is_large, Reader reader) override;
  void CheckInterrupt() override { engine_.interpreter().CheckSignals(); }
  void WhileUnlocked(const std::function<void()>& wait) override { Interpreter::WithoutGil(wait); }

  // jaxlib keeps the GIL while it waits for an array that it is moving to another backend, and
  // our results need the GIL to become ready. So only callers that are known to let go of it, and
  // that say so through CallAllowingAsyncRead, get their reads asynchronously. The same goes
  // for the main thread without the GIL, since jaxlib's own wait would not notice Ctrl-C.
  bool CallerMayWaitLocked() const override;
  static py::object CallAllowingAsyncRead(const py::object& read, const py::object& array);

 private:
  std::shared_ptr<const CompiledProgram> Build(const char* method, std::string_view bytes,
                                               std::string_view compile_options,
                                               const Topology& pod);

  Ref engine_;
};

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_PYTHON_ENGINE_H_
