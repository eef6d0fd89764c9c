#include "xla_plugin/python/python_engine.h"

#include <pybind11/numpy.h>

#include <array>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/python/conversions.h"

namespace pocketpod::python {
namespace {

using OnInterrupt = Interpreter::OnInterrupt;

// pybind11's own call builds a tuple, which shows in the cost of a launch.
py::object Invoke(const Ref& function, const auto&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> stack = {arguments.ptr()...};
  PyObject* result = PyObject_Vectorcall((*function).ptr(), stack.data(), stack.size(), nullptr);
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The functions of a pocketpod.engine.runner.Runner.
struct Runner {
  Runner(Interpreter& python, py::handle runner)
      : start(python, runner.attr("start")),
        take_token(python, runner.attr("take_token")),
        take_results(python, runner.attr("take_results")),
        is_ready(python, runner.attr("is_ready")),
        import_array(python, runner.attr("import_array")),
        wait(std::make_shared<Ref>(python, runner.attr("wait"))),
        read(std::make_shared<Ref>(python, runner.attr("read"))),
        is_brief(runner.attr("is_brief").cast<bool>()) {}

  Ref start;
  Ref take_token;
  Ref take_results;
  Ref is_ready;
  Ref import_array;
  // Runs and arrays need these after their program is gone.
  std::shared_ptr<const Ref> wait;
  std::shared_ptr<const Ref> read;
  bool is_brief;
};

class EngineArray : public Contents {
 public:
  EngineArray(std::shared_ptr<const Ref> read, py::object array, int64_t bytes)
      : read_(std::move(read)), array_(read_->interpreter(), std::move(array), bytes) {}

  py::handle array() const { return *array_; }

  View Map(int piece) const override {
    View view;
    Interpreter& python = array_.interpreter();
    const auto map = [&] {
      const py::tuple read = Invoke(*read_, *array_, py::int_(piece));
      const py::array values = read[0];
      view.data = static_cast<const std::byte*>(values.data());
      view.strides.assign(values.strides(), values.strides() + values.ndim());
      view.owner = std::make_shared<Ref>(python, values, values.nbytes());
      view.in_place = !read[1].cast<bool>();
    };
    python.Call(map, OnInterrupt::kRetry);
    return view;
  }

 private:
  std::shared_ptr<const Ref> read_;
  Ref array_;
};

class EngineRun : public Completion {
 public:
  EngineRun(std::shared_ptr<const Ref> wait, py::object token)
      : wait_(std::move(wait)), token_(wait_->interpreter(), std::move(token), 0) {}

  void Wait() override {
    token_.interpreter().Call([this] { Invoke(*wait_, *token_); });
  }

 private:
  std::shared_ptr<const Ref> wait_;
  Ref token_;
};

class PythonProgram : public Program {
 public:
  PythonProgram(Interpreter& python, const py::object& program)
      : Program(ToProgramInfo(program.attr("description"))),
        python_(python),
        serialize_(python, program.attr("serialize")) {
    const py::object runner = program.attr("runner");
    if (!runner.is_none()) runner_ = std::make_unique<Runner>(python, runner);
  }

  std::string Serialize() const override {
    std::string bytes;
    python_.Call([&] { bytes = py::bytes((*serialize_)()); });
    return bytes;
  }

  std::unique_ptr<Contents> Import(int parameter, std::vector<View> pieces) const override {
    const Port& port = info().parameters[parameter];
    std::unique_ptr<Contents> array;
    const auto import_array = [&] {
      py::list buffers;
      for (const View& piece : pieces) buffers.append(HostView{piece, port.shape->bytes()});
      array = Wrap((*runner().import_array)(parameter, buffers), port);
    };
    python_.Call(import_array, OnInterrupt::kRetry);
    return array;
  }

  Started Run(std::span<const Contents* const> arguments, bool idle) const override {
    Started started;
    const auto launch = [&] {
      py::list arrays(arguments.size());
      for (size_t i = 0; i < arguments.size(); ++i) {
        arrays[i] = static_cast<const EngineArray*>(arguments[i])->array();
      }
      // Waking a worker to wait for a brief run would take longer than the run.
      const bool brief = runner().is_brief && idle;
      const bool with_token = !brief || Devices() > 1;
      const py::object run = Invoke(runner().start, arrays, py::bool_(with_token));
      py::object token = with_token ? Invoke(runner().take_token, run) : py::object();
      const py::list results = Invoke(runner().take_results, run);
      started.results.reserve(results.size());
      for (size_t i = 0; i < results.size(); ++i) {
        started.results.push_back(Wrap(results[i], info().results[i]));
      }
      if (!with_token) return;
      const bool ends_now = brief || (Devices() == 1 && !results.empty() &&
                                      Invoke(runner().is_ready, results[0]).cast<bool>());
      if (ends_now && Succeeds(token)) return;
      started.completion = std::make_unique<EngineRun>(runner().wait, std::move(token));
    };
    python_.Call(std::cref(launch));
    return started;
  }

 private:
  int Devices() const { return info().replicas * info().partitions; }

  const Runner& runner() const {
    if (!runner_) {
      throw Error(Code::kFailedPrecondition, info().name, " is for a pod that is not attached.");
    }
    return *runner_;
  }

  std::unique_ptr<Contents> Wrap(py::object array, const Port& port) const {
    return std::make_unique<EngineArray>(runner().read, std::move(array),
                                         port.shape->bytes() * Devices());
  }

  // A failure is left for the completion to report, to the results and not to the caller.
  bool Succeeds(py::handle token) const {
    try {
      Invoke(*runner().wait, token);
      return true;
    } catch (const py::error_already_set&) {
      return false;
    }
  }

  Interpreter& python_;
  Ref serialize_;
  std::unique_ptr<Runner> runner_;
};

std::string_view StableHlo(const Source& source) {
  if (source.format != "mlir") {
    throw Error(Code::kUnimplemented, "pocketpod compiles StableHLO, not the format ",
                Quote(source.format), ".");
  }
  return source.code;
}

thread_local bool is_patient_reader = false;

}  // namespace

bool PythonEngine::CallerMayWaitLocked() const {
  return !is_patient_reader && PyGILState_Check() != 0;
}

py::object PythonEngine::CallAsPatientReader(const py::object& read, const py::object& array) {
  const bool before = std::exchange(is_patient_reader, true);
  PyObject* result = PyObject_CallOneArg(read.ptr(), array.ptr());
  is_patient_reader = before;
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::shared_ptr<const Program> PythonEngine::Compile(const Source& source, const Topology& pod) {
  return Build("compile", StableHlo(source), source.compile_options, pod);
}

std::shared_ptr<const Program> PythonEngine::CompileOnly(const Source& source,
                                                         const Topology& pod) {
  return Build("compile_only", StableHlo(source), source.compile_options, pod);
}

std::shared_ptr<const Program> PythonEngine::Deserialize(std::string_view bytes,
                                                         std::string_view compile_options,
                                                         const Topology& pod) {
  return Build("deserialize", bytes, compile_options, pod);
}

std::shared_ptr<const Program> PythonEngine::Build(const char* method, std::string_view bytes,
                                                   std::string_view compile_options,
                                                   const Topology& pod) {
  std::shared_ptr<const Program> program;
  Interpreter& python = engine_.interpreter();
  python.Call([&] {
    py::list ids;
    for (const Site& site : pod.sites()) ids.append(site.id);
    const py::object described = (*engine_).attr("pod")(pod.Describe(), ids);
    program = std::make_shared<PythonProgram>(
        python, (*engine_).attr(method)(py::bytes(bytes), py::bytes(compile_options), described));
  });
  return program;
}

}  // namespace pocketpod::python
