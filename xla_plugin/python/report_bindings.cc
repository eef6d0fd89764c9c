#include "xla_plugin/python/report_bindings.h"

#include <pybind11/stl.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "xla_plugin/runtime/machine_memory.h"
#include "xla_plugin/runtime/pod_clock.h"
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

// Writes an exit code other than zero to the file `path`, for a launcher that is not our parent.
void RecordExitCode(std::string path) {
  const auto handler = [](int status, void* argument) {
    const std::unique_ptr<std::string> file(static_cast<std::string*>(argument));
    if (status % 256 != 0) std::ofstream(*file) << (status & 255);
  };
  on_exit(handler, std::make_unique<std::string>(std::move(path)).release());
}

double Seconds(std::chrono::duration<double> duration) { return duration.count(); }

auto UsageByProgram(const PodClock& clock) {
  std::map<int, std::tuple<int64_t, double, double, double, double>> usages;
  for (const auto& [stats_index, program] : clock.UsageByProgram()) {
    const auto& [busy, idle, overhead, blocked] = program.usage;
    usages[stats_index] = {program.calls, Seconds(busy), Seconds(idle), Seconds(overhead),
                           Seconds(blocked)};
  }
  return usages;
}

}  // namespace

void AddReportFunctions(pybind11::module_& module) {
  pybind11::class_<RunStats>(module, "RunStats")
      .def("open", &RunStats::Open)
      .def("read", [](const RunStats& run_stats) {
        auto [calls, hbm_bytes, calls_per_sample] = run_stats.Read();
        return std::tuple(std::move(calls), std::move(hbm_bytes), calls_per_sample);
      });
  pybind11::class_<PodClock>(module, "PodClock")
      .def("note_compile", &PodClock::NoteCompile)
      .def("usage_by_program", UsageByProgram)
      .def("seconds_since_busy",
           [](const PodClock& clock) { return Seconds(clock.Now() - clock.BusyUntil()); })
      .def("stop", &PodClock::Stop, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("available_machine_bytes", [] { return MachineMemory().Available(); });
  module.def("record_exit_code", RecordExitCode);
  module.def("override_zero_exit_code", OverrideZeroExitCode);
}

}  // namespace pocketpod::python
