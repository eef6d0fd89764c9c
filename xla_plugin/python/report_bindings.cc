#include "xla_plugin/python/report_bindings.h"

#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <tuple>
#include <utility>

#include "xla_plugin/runtime/run_stats.h"

namespace pocketpod::python {
namespace {

// Replaces an exit code of zero with `code`. Python's exit handlers cannot see or change the code.
void OverrideZeroExitCode(int code) {
  const auto handler = [](int status, void* argument) {
    const std::unique_ptr<int> replacement(static_cast<int*>(argument));
    if (status % 256 != 0) return;
    std::ignore = std::fflush(nullptr);
    std::_Exit(*replacement);
  };
  on_exit(handler, std::make_unique<int>(code).release());
}

}  // namespace

void AddReportFunctions(pybind11::module_& module) {
  pybind11::class_<RunStats>(module, "RunStats")
      .def("open", &RunStats::Open)
      .def("read", [](const RunStats& run_stats) {
        auto [calls, hbm_bytes, calls_per_sample] = run_stats.Read();
        return std::tuple(std::move(calls), std::move(hbm_bytes), calls_per_sample);
      });
  module.def("override_zero_exit_code", OverrideZeroExitCode);
}

}  // namespace pocketpod::python
