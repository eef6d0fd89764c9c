#include "xla_plugin/python/python_program.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/python/conversions.h"
#include "xla_plugin/python/engine_array.h"
#include "xla_plugin/runtime/uncomputed.h"

namespace pocketpod::python {
namespace {

using OnInterrupt = Interpreter::OnInterrupt;

// The layout id of an imported stack of shards. No parameter or result has it.
constexpr ArrayLayoutId kStack = -3;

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

// Wraps a pocketpod.executors.interface.Runner. Every method needs the GIL.
class Runner {
 public:
  Runner(Interpreter& python, Engine& engine, py::handle runner)
      : engine_(engine),
        start_(python, runner.attr("start")),
        take_token_(python, runner.attr("take_token")),
        take_results_(python, runner.attr("take_results")),
        is_ready_(python, runner.attr("is_ready")),
        wait_(std::make_shared<Ref>(python, runner.attr("wait"))),
        read_(std::make_shared<Ref>(python, runner.attr("read"))),
        results_(ToArraySpecs(runner.attr("results"))),
        devices_(runner.attr("devices").cast<int>()),
        is_brief_(runner.attr("is_brief").cast<bool>()) {
    for (const ArraySpec& spec : results_) {
      result_bytes_.push_back(spec.tiling ? spec.tiling->Whole(*spec.shape).bytes()
                                          : spec.shape->bytes() * devices_);
    }
  }

  CompiledProgram::Started Run(const py::list& arrays, bool idle) const {
    CompiledProgram::Started started;
    // Waking a worker to wait for a brief run would take longer than the run.
    const bool brief = is_brief_ && idle;
    const bool with_token = !brief || devices_ > 1;
    const py::object run = Invoke(start_, arrays, py::bool_(with_token));
    py::object token = with_token ? Invoke(take_token_, run) : py::object();
    const py::list results = Invoke(take_results_, run);
    started.results.reserve(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      started.results.push_back(Wrap(results[i], results_[i], result_bytes_[i]));
    }
    if (!with_token) return started;
    const bool ends_now =
        brief || (devices_ == 1 && !results.empty() && Invoke(is_ready_, results[0]).cast<bool>());
    if (!ends_now || !Succeeds(token)) {
      started.completion = std::make_unique<EngineRun>(wait_, std::move(token));
    }
    return started;
  }

  std::unique_ptr<Contents> Wrap(py::object array, const ArraySpec& spec, int64_t bytes,
                                 std::weak_ptr<const void> borrowed = {}) const {
    if (array.is_none()) {
      return std::make_unique<Uncomputed>(engine_, spec.shape->dims().size(),
                                          spec.global_bytes > kMaxSmallBytes);
    }
    return std::make_unique<EngineArray>(read_, std::move(array), spec, bytes, std::move(borrowed));
  }

 private:
  // Waits for a run. A failure is left for the Completion, which reports it through the results.
  bool Succeeds(py::handle token) const {
    try {
      Invoke(*wait_, token);
      return true;
    } catch (const py::error_already_set&) {
      return false;
    }
  }

  Engine& engine_;
  Ref start_;
  Ref take_token_;
  Ref take_results_;
  Ref is_ready_;
  // Runs and arrays need these after their program is gone.
  std::shared_ptr<const Ref> wait_;
  std::shared_ptr<const Ref> read_;
  std::vector<ArraySpec> results_;
  std::vector<int64_t> result_bytes_;
  int devices_;
  bool is_brief_;
};

class PythonProgram : public CompiledProgram {
 public:
  PythonProgram(Interpreter& python, Engine& engine, const py::object& program)
      : CompiledProgram(ToProgramInfo(program)),
        python_(python),
        engine_(engine),
        program_(python, program),
        executable_(python, program.attr("executable")) {
    if ((*executable_).is_none()) return;
    runner_.emplace(python, engine, (*executable_).attr("runner"));
    always_specializes_ = info().is_dry && !(*executable_).attr("specialize").is_none();
  }

  py::handle object() const { return *program_; }

  std::string Serialize() const override {
    std::string bytes;
    python_.Call([&] { bytes = py::bytes(object().attr("serialize")()); });
    return bytes;
  }

  std::unique_ptr<Contents> Import(int parameter, const HostArrays& host) const override {
    const Runner& runner = this->runner();
    ArraySpec spec = info().parameters[parameter];
    if (!host.stacking.empty()) spec.layout_id = kStack;
    std::unique_ptr<Contents> contents;
    const auto import_array = [&] {
      py::list views;
      const auto borrowed = std::make_shared<const std::vector<View>>(host.arrays);
      for (View view : host.arrays) {
        view.owner = borrowed;
        views.append(HostView{std::move(view), host.bytes});
      }
      py::object array = (*executable_).attr("import_array")(parameter, views, host.stacking);
      contents =
          runner.Wrap(std::move(array), spec, host.bytes * std::ssize(host.arrays), borrowed);
    };
    python_.Call(import_array, OnInterrupt::kRetry);
    return contents;
  }

  Started Run(std::span<const Contents* const> arguments, bool idle) const override {
    const auto is_stack = [](const Contents* each) {
      return each != nullptr && each->layout_id() == kStack;
    };
    if (always_specializes_ || std::ranges::any_of(arguments, is_stack)) {
      return RunSpecialized(arguments, idle);
    }
    Started started;
    const auto launch = [&] { started = runner().Run(Arrays(arguments), idle); };
    python_.Call(std::cref(launch));
    return started;
  }

 private:
  const Runner& runner() const {
    if (!runner_) {
      throw Error(Code::kFailedPrecondition, info().name, " is for a pod that is not attached.");
    }
    return *runner_;
  }

  static py::list Arrays(std::span<const Contents* const> arguments) {
    py::list arrays(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto* argument = static_cast<const EngineArray*>(arguments[i]);
      arrays[i] = argument != nullptr ? argument->array() : py::handle(Py_None);
    }
    return arrays;
  }

  Started RunSpecialized(std::span<const Contents* const> arguments, bool idle) const {
    // This may take a compile, and the donated arguments are gone by now, so it has to succeed.
    std::optional<Ref> specialized;
    python_.Call(
        [&] { specialized.emplace(python_, (*executable_).attr("specialize")(Arrays(arguments))); },
        OnInterrupt::kRetry);
    Started started;
    python_.Call([&] {
      const auto [runner, arrays] = (*specialized.value()).cast<std::pair<py::object, py::list>>();
      started = Runner(python_, engine_, runner).Run(arrays, idle);
    });
    return started;
  }

  Interpreter& python_;
  Engine& engine_;
  Ref program_;
  Ref executable_;
  std::optional<Runner> runner_;
  bool always_specializes_ = false;
};

}  // namespace

std::shared_ptr<const CompiledProgram> WrapProgram(Interpreter& python, Engine& engine,
                                                   const py::object& program) {
  return std::make_shared<PythonProgram>(python, engine, program);
}

py::handle ObjectOf(const CompiledProgram& program) {
  return static_cast<const PythonProgram&>(program).object();
}

}  // namespace pocketpod::python
